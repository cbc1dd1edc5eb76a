"""Writes the dashboards: python deploy/grafana/generate.py"""

import json
from pathlib import Path

FOLDER = Path(__file__).with_name("dashboards")
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_COLUMNS = 24
LINKS = {  # a table's column, and where a click on it leads
    "node": "/d/gpumond-node?var-node=${__value.raw}&${__url_time_range}",
    "job_id": "/d/gpumond-job?var-job=${__value.raw}&${__url_time_range}",
}

CLUSTER = 'cluster=~"$cluster"'
JOB = f'{CLUSTER},job_id="$job"'
STATES = "working", "waiting", "idle", "unknown"
SPLIT = "gpu:gpumond_time:ratio_rate5m"


def panel(kind, title, queries, unit="short", height=8, about="", instant=False, **defaults):
    """`queries` maps each legend to its PromQL."""
    targets = [
        {
            "refId": chr(ord("A") + number),
            "datasource": SOURCE,
            "expr": expr,
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
            "format": "table" if kind == "table" else "time_series",
        }
        for number, (legend, expr) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": SOURCE,
        "targets": targets,
        "gridPos": {"h": height},
        "fieldConfig": {"defaults": {"unit": unit, **defaults}, "overrides": []},
    }


def lines(title, queries, unit="short", about=""):
    top = {"max": 1} if unit == "percentunit" else {}
    return panel("timeseries", title, queries, unit, about=about, min=0, **top)


def stat(title, expr, unit="short", about=""):
    color = {"mode": "fixed", "fixedColor": "text"}
    return panel("stat", title, {"": expr}, unit, 4, about, instant=True, color=color)


def table(title, expr, columns, value=None, about=""):
    """`value` heads the column of numbers; without it they are hidden."""
    shown = panel("table", title, {"": expr}, "none", 7, about, instant=True, noValue="none")
    options = {
        "excludeByName": {"Time": True, "Value": value is None},
        "indexByName": {name: place for place, name in enumerate([*columns, "Value"])},
        "renameByName": {"Value": value or ""},
    }
    shown["transformations"] = [{"id": "organize", "options": options}]
    overrides = shown["fieldConfig"]["overrides"]
    for name in LINKS:
        if name in columns:
            link = {"title": f"Open this {name.removesuffix('_id')}", "url": LINKS[name]}
            overrides.append(override(name, "links", [link]))
    if value:
        overrides.append(override(value, "decimals", 1))
        shown["options"] = {"sortBy": [{"displayName": value, "desc": True}]}
    return shown


def override(column, key, value):
    matcher = {"id": "byName", "options": column}
    return {"matcher": matcher, "properties": [{"id": key, "value": value}]}


def findings(selector):
    columns = ["severity", "kind", "node", "gpu", "job_id", "role"]
    series = f"gpu:gpumond_finding:info{{{selector}}}"
    # A finding is shown by its suspects, or by all its GPUs where it has none.
    expr = (
        f'gpu:gpumond_finding:info{{{selector},role="suspect"}}'
        f" or on (cluster, instance, kind, job_id) {series}"
    )
    about = "For the evidence and the next step, open the node's own page or run gpumond status."
    return table("Findings", f"group by ({', '.join(columns)}) ({expr})", columns, about=about)


def suspects(title, selector):
    expr = f"group by (job_id, node, gpu) (job_gpu:gpumond_suspect:info{{{selector}}})"
    about = "As of the last two minutes, so a checkpoint can show here briefly."
    return table(title, expr, ["job_id", "node", "gpu"], about=about)


def wasted_hours(labels, selector):
    idle, waiting = (
        f"increase(gpumond_job_gpu_{how}_seconds_total{{{selector}}}[$__range])"
        for how in ("idle", "waiting")
    )
    either = f'{idle} or label_replace({waiting}, "as", "waiting", "", "")'
    return f"sum by ({', '.join(labels)}) ({either}) / 3600"


def gpu_rows(of, legend):
    """The time split, then the readings. `of` narrows a query to the GPUs in question."""
    where = f'{{{CLUSTER},instance=~"$instance"}}'  # or Prometheus would load the whole fleet

    def gauge(title, name, unit, about=""):
        return lines(title, {legend: of(f"gpumond_gpu_{name}{where}")}, unit, about)

    def rate(title, name, unit):
        per_gpu = f"sum without (type) (rate(gpumond_gpu_{name}_total{where}[$__rate_interval]))"
        return lines(title, {legend: of(per_gpu)}, unit)

    def share(state):
        series = f'{SPLIT}{{{CLUSTER},instance=~"$instance",state="{state}"}}'
        about = "Share of the last 5 minutes. The four add up."
        return lines(state.title(), {legend: of(series)}, "percentunit", about)

    return [
        [share(state) for state in STATES],
        [
            gauge("Utilization", "utilization_ratio", "percentunit", "A waiting GPU reads 100%."),
            gauge("Power", "power_watts", "watt", "Falls when a GPU waits."),
            gauge("Memory activity", "memory_activity_ratio", "percentunit", "Follows real work."),
        ],
        [
            rate("NVLink sent", "nvlink_transmit_bytes", "Bps"),
            rate("NVLink received", "nvlink_receive_bytes", "Bps"),
            rate("NVLink errors", "nvlink_errors", "cps"),
        ],
        [
            gauge("Memory used", "memory_used_bytes", "bytes"),
            gauge("SM clock", "sm_clock_hertz", "hertz"),
            gauge("Temperature", "temperature_celsius", "celsius"),
        ],
    ]


def fleet():
    def total(name):
        return f"sum(gpumond_{name}{{{CLUSTER}}})"

    def gpus(state):
        about = "In GPUs, over the last 5 minutes: two that are half idle count as one."
        return stat(state.title(), f'sum({SPLIT}{{{CLUSTER},state="{state}"}})', about=about)

    def traffic(way):
        return f"sum(rate(gpumond_gpu_nvlink_{way}_bytes_total{{{CLUSTER}}}[$__rate_interval]))"

    def waste(title, *labels):
        expr = f"topk(20, {wasted_hours(labels, CLUSTER)})"
        return table(title, expr, labels, "GPU-hours", "Idle or waiting, in the range shown.")

    states = f"sum by (state) ({SPLIT}{{{CLUSTER}}})"
    links = f"sum by (state) (gpumond_gpu_nvlink_links{{{CLUSTER}}})"
    utilization = f"avg(gpumond_gpu_utilization_ratio{{{CLUSTER}}})"
    rows = [
        [findings(CLUSTER), suspects("GPUs that their job waits for", CLUSTER)],
        [
            stat("Nodes that answer", f'sum(up{{{CLUSTER},job="gpumond"}})'),
            stat("Nodes that do not", f'sum(1 - up{{{CLUSTER},job="gpumond"}})'),
            stat("GPUs read", total("gpu_up")),
        ],
        [gpus(state) for state in STATES],
        [
            lines("Utilization", {"mean": utilization}, "percentunit", "A waiting GPU reads 100%."),
            lines("Power", {"all GPUs": total("gpu_power_watts")}, "watt"),
            lines("Time split, in GPUs", {"{{state}}": states}),
        ],
        [
            lines("NVLink", {"sent": traffic("transmit"), "received": traffic("receive")}, "Bps"),
            lines("NVLinks by state", {"{{state}}": links}),
        ],
        [
            waste("Waste by job", "job_id", "user"),
            waste("Waste by user", "user"),
            waste("Waste by account", "account"),
        ],
    ]
    return dashboard("fleet", rows)


def node():
    here = f'{CLUSTER},node="$node"'

    def of(expr):
        return f"{expr} and on (cluster, instance) gpumond_info{{{here}}}"

    columns = ["gpu", "job_id", "user", "account", "partition"]
    jobs = f"group by ({', '.join(columns)}) ({of('gpumond_gpu_job_info')})"
    rows = [[findings(here), table("Jobs", jobs, columns)], *gpu_rows(of, "GPU {{gpu}}")]
    chosen = variable("node", f"gpumond_info{{{CLUSTER}}}", "node")
    return dashboard("node", rows, chosen, instances(f"gpumond_info{{{here}}}"))


def job():
    held = (
        f"(group by (cluster, instance, uuid, gpu) (gpumond_gpu_job_info{{{JOB}}})"
        " * on (cluster, instance) group_left (node) topk by (cluster, instance) (1, gpumond_info))"
    )

    def of(expr):
        return f"{held} * on (cluster, instance, uuid) group_left () {expr}"

    def total(name):
        return f"sum(increase(gpumond_job_{name}_total{{{JOB}}}[$__range]))"

    def hours(state):
        return stat(f"GPU-hours {state}", f"{total(f'gpu_{state}_seconds')} / 3600", about=in_range)

    in_range = "In the range shown."
    rows = [
        [findings(JOB), suspects("GPUs that the job waits for", JOB)],
        [
            stat("GPUs", f"count({held})"),
            stat("GPU-hours", f"{total('gpu_allocated_seconds')} / 3600", about=in_range),
            stat("GPU-hours idle or waiting", wasted_hours([], JOB), about=in_range),
            stat("Energy", f"{total('energy_joules')} / 3600", "watth", in_range),
        ],
        [hours(state) for state in STATES],
        *gpu_rows(of, "{{node}} GPU {{gpu}}"),
    ]
    chosen = variable("job", f"gpumond_gpu_job_info{{{CLUSTER}}}", "job_id")
    return dashboard("job", rows, chosen, instances(f"gpumond_gpu_job_info{{{JOB}}}"))


def instances(series):
    everything = {"text": "All", "value": "$__all"}
    return variable("instance", series, "instance", includeAll=True, multi=True, current=everything)


def variable(name, series, label, **more):
    query = f"label_values({series}, {label})"
    common = {"type": "query", "datasource": SOURCE, "refresh": 2, "sort": 1}
    return {"name": name, "query": query, **common, **more}


def dashboard(name, rows, *variables):
    panels, y = [], 0
    for row in rows:
        width = GRID_COLUMNS // len(row)
        for place, shown in enumerate(row):
            shown["gridPos"] |= {"w": width, "x": place * width, "y": y}
            panels.append({"id": len(panels) + 1, **shown})
        y += max(shown["gridPos"]["h"] for shown in row)
    source = {"name": "datasource", "type": "datasource", "query": "prometheus"}
    cluster = variable("cluster", "gpumond_info", "cluster", includeAll=True, allValue=".*")
    return {
        "uid": f"gpumond-{name}",
        "title": f"GPUs: {name}",
        "tags": ["gpumond"],
        "schemaVersion": 39,
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "graphTooltip": 1,
        "links": [{"type": "dashboards", "tags": ["gpumond"], "keepTime": True}],
        "templating": {"list": [source, cluster, *variables]},
        "panels": panels,
    }


def files():
    return {
        FOLDER / f"{make.__name__}.json": json.dumps(make(), indent=1) + "\n"
        for make in (fleet, node, job)
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
