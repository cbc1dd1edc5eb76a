"""The dashboards against Grafana's own schema, which it publishes as TypeScript types."""

import json
import subprocess

import pytest

from tests.support.prometheus import DEPLOY

pytestmark = pytest.mark.system

PACKAGES = "@grafana/schema@11.6.0", "typescript@5.8.3"
BOARDS = [json.loads(path.read_text()) for path in (DEPLOY / "grafana/dashboards").iterdir()]
# JSON has an enum's value where the schema has its member.
TYPES = """
import type { Dashboard } from "@grafana/schema";
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schema")
    flags = "--silent", "--no-audit", "--no-fund", "--ignore-scripts", f"--prefix={folder}"
    subprocess.run(["npm", "install", *flags, *PACKAGES], check=True)

    def check(boards):
        source = f"{TYPES}const boards: Json<Dashboard>[] = {json.dumps(boards, indent=1)};"
        (folder / "boards.ts").write_text(source)
        flags = "--noEmit", "--strict", "--skipLibCheck", "--module", "nodenext"
        command = "node_modules/.bin/tsc", *flags, "boards.ts"
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        assert bool(done.returncode) == bool(done.stdout)
        return done.stdout

    return check


def test_the_dashboards_follow_the_schema(errors):
    assert BOARDS and errors(BOARDS) == ""


def test_the_check_finds_a_missing_key_an_unknown_key_and_a_wrong_value(errors):
    board = BOARDS[0]
    found = errors(
        [
            board | {"links": [{"type": "dashboards", "tags": ["gpumond"], "keepTime": True}]},
            board | {"panels": [board["panels"][0] | {"colour": "red"}]},
            board | {"templating": {"list": [{"name": "job", "type": "riddle"}]}},
        ]
    )
    assert "asDropdown" in found and "colour" in found and "riddle" in found
