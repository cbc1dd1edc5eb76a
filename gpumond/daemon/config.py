"""Every setting of the daemon."""

from dataclasses import dataclass, field
from pathlib import Path

from gpumond.detect.hardware.settings import Expectations
from gpumond.detect.thresholds import Thresholds
from gpumond.export.settings import MetricsSettings, WebSettings
from gpumond.jobs.settings import JobSettings, KubernetesSettings, SlurmSettings
from gpumond.model.settings import duration, one_of, optional_path, setting, some_of
from gpumond.model.xids import XidActions
from gpumond.sources.demo.scenarios import SCENARIOS


@dataclass(frozen=True)
class PrometheusSettings:
    """For commands. The daemon accepts them so that a site needs only one file."""

    url: str = setting("", str.strip, "the Prometheus that `job`, `fleet` and `reclaim` read")
    username: str = setting("", str.strip, "the user name for its basic auth")
    password_file: Path | None = setting("", optional_path, "a file with that user's password")
    token_file: Path | None = setting("", optional_path, "a file with a bearer token for it")
    ca_file: Path | None = setting(
        "", optional_path, "the authority that signed its certificate; without it, the system's"
    )
    tenant: str = setting("", str.strip, "the tenant, for Mimir, Cortex or Thanos")
    tenant_header: str = setting(
        "", str.strip, "the header that names it; without it, X-Scope-OrgID and THANOS-TENANT"
    )
    timeout: float = setting("30s", duration("1s", "1h"), "how long each answer may take in all")


def _sysfs(text: str) -> str:
    """A wrong path would look like a node with no ports."""
    if text != "/sys" and not Path(text).is_dir():
        raise ValueError("expected a folder that exists")
    return text


@dataclass(frozen=True)
class HostSettings:
    sysfs: str = setting(
        "/sys", _sysfs, "where the host's sysfs is mounted, for the network's ports"
    )


@dataclass(frozen=True)
class Config:
    interval: float = setting(
        "2s", duration("200ms", "1h"), "how often to read a GPU that is allocated or in use"
    )
    idle_interval: float = setting("60s", duration("200ms", "1h"), "how often to read a free GPU")
    state_dir: Path | None = setting(
        "",
        optional_path,
        "the folder of the daemon's socket; without it, /run/gpumond for the service"
        " and a private node-local folder for a user's own run",
    )
    demo: str = setting(
        "", one_of("", *SCENARIOS), f"serve a simulated node: {', '.join(SCENARIOS)}"
    )
    node_name: str = setting("", str.strip, "this node's name; without it, the short host name")
    compat: frozenset[str] = setting(
        "", some_of("dcgm", "jobstats"), "also export the metrics of: dcgm, jobstats"
    )
    textfile: Path | None = setting(
        "", optional_path, "also write the metrics to this file, for node_exporter"
    )
    summary_interval: float = setting(
        "10m", duration(), "how often to log a summary of the node; 0 never does"
    )
    web: WebSettings = field(default_factory=WebSettings)
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    host: HostSettings = field(default_factory=HostSettings)
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)
    detect: Thresholds = field(default_factory=Thresholds)
    expect: Expectations = field(default_factory=Expectations)
    xid: XidActions = field(default_factory=XidActions)
    prometheus: PrometheusSettings = field(default_factory=PrometheusSettings)

    @property
    def jobs(self) -> JobSettings:
        return JobSettings(self.node_name, self.slurm, self.kubernetes)
