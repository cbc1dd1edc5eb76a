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
OTHER_DASHBOARDS = {  # Grafana's schema requires each of these keys
    "type": "dashboards",
    "title": "GPUs",
    "tags": ["gpumond"],
    "icon": "dashboard",
    "tooltip": "",
    "asDropdown": False,
    "includeVars": False,
    "keepTime": True,
    "targetBlank": False,
}

CLUSTER = 'cluster=~"$cluster"'
JOB = f'{CLUSTER},job_id="$job"'
STATES = "working", "waiting", "idle", "unknown"
SPLIT = "gpu:gpumond_time:ratio_rate5m"
START, END = (f"gpumond_finding_{edge}_timestamp_seconds" for edge in ("start", "end"))
NOTES = {"working": " Includes the time of GPUs that are only known to be busy."}
STEP = "The period at which the GPU's work repeats, which may be a micro-batch. Absent if unclear."
FLOPS = "The share of the card's peak tensor throughput in use, where the card reports it."
UNSPLIT = "Their work cannot be told from waiting, so their working time may include waiting."
PORTS = "InfiniBand and RoCE ports that are or were in use."
RECENT = "Within detect.error-memory. Only InfiniBand and RoCE ports that have any."
INSTANCES = f'{CLUSTER},instance=~"$instance"'
OF_NODES = "{{node}} GPU {{gpu}}", "{{node}} {{port}}"
CAUSE = "cause", "xid", "rank", "host_cause"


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


def by_suspects(series):
    """A finding is shown by its suspects, or by all its GPUs where it has none."""
    suspects = series(',role="suspect"')
    return f"({suspects}) or on (cluster, instance, kind, job_id) ({series('')})"


def findings(selector):
    """Those that last."""

    def series(role):
        start, end = (f"{name}{{{CLUSTER}{role}}}" for name in (START, END))
        return (
            f"({start} unless {end}) * on (cluster, instance) group_left (node)"
            f" node:gpumond_active:info{{{selector}}}"
        )

    columns = ["severity", "kind", *CAUSE, "node", "gpu", "job_id", "role"]
    about = "For the evidence and the next step, open the node's own page or run gpumond status."
    expr = f"group by ({', '.join(columns)}) ({by_suspects(series)})"
    return table("Findings", expr, columns, about=about)


def past_findings(nodes):
    """All of the job's in the range shown."""

    def series(role):
        return f"min_over_time({START}{{{JOB}{role}}}[$__range]) * {nodes}"

    columns = ["severity", "kind", *CAUSE, "node", "gpu", "role"]
    expr = f"1000 * min by ({', '.join(columns)}) ({by_suspects(series)})"
    about = "In the range shown. gpumond job gives the advice."
    shown = table("Findings", expr, columns, "Began", about)
    shown["fieldConfig"]["overrides"].append(override("Began", "unit", "dateTimeAsIso"))
    return shown


def suspects(selector):
    """Also those that only a comparison of nodes shows."""
    series = f'job_gpu:gpumond_holdup:info{{{selector},severity!="info"}}'
    return f"group by (job_id, user, node, gpu, kind, cause) ({series})"


def pods(selector):
    columns = ["node", "gpu", "job_id", "pod"]
    held = f"gpu:gpumond_pod:info{{{selector}}} * on (cluster, instance) group_left (node)"
    expr = f"group by ({', '.join(columns)}) ({held} node:gpumond_active:info)"
    return table("Pods", expr, columns, about="Under Kubernetes, those that hold the GPUs now.")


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
        about = "Share of the last 5 minutes. The four add up." + NOTES.get(state, "")
        return lines(state.title(), {legend: of(series)}, "percentunit", about)

    return [
        [share(state) for state in STATES],
        [
            gauge("Step time", "step_seconds", "s", STEP),
            gauge("FLOP utilization", "flops_ratio", "percentunit", FLOPS),
            gauge("Only known to be busy", "unsplit", "bool_yes_no", UNSPLIT),
        ],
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


def fault_rows(of, gpu, port):
    """The counters themselves, since rate() misses an XID, whose series is born at 1.

    `of` narrows a metric to the nodes in question. `gpu` and `port` are legends.
    """

    def raised(title, about, **names):
        queries = {f"{gpu} {how}": of(f"gpumond_gpu_{name}", " > 0") for how, name in names.items()}
        return quiet(title, queries, about)

    def quiet(title, queries, about):
        """Only what is amiss has a line, so that one card stands out among thousands."""
        return panel("timeseries", title, queries, about=about, min=0, decimals=0)

    xids = {f"{gpu} XID {{{{xid}}}}": of("gpumond_gpu_xid_errors_total", "")}
    return [
        [
            quiet("XIDs", xids, "Since the boot, with those of applications."),
            raised(
                "ECC errors",
                "Since the driver was loaded. Only cards that have any.",
                uncorrected="ecc_uncorrected_errors_total",
                corrected="ecc_corrected_errors_total",
            ),
            raised(
                "Remapped rows",
                "In the card's life. Only cards that have any.",
                uncorrectable="remapped_uncorrectable_rows_total",
                correctable="remapped_correctable_rows_total",
                pending="row_remap_pending",
                failed="row_remap_failed",
            ),
        ],
        [
            quiet("Port faults", {port + " {{cause}}": of("gpumond_port_fault", "")}, PORTS),
            quiet("Port downs", {port: of("gpumond_port_recent_downs", " > 0")}, RECENT),
            quiet("Port errors", {port: of("gpumond_port_recent_errors", " > 0")}, RECENT),
        ],
    ]


def with_node(selector):
    """For fault_rows: adds the node's name."""
    info = f"topk by (cluster, instance) (1, gpumond_info{{{selector}}})"
    return lambda name, test: (
        f"({name}{{{selector}}}{test}) * on (cluster, instance) group_left (node) {info}"
    )


def fleet():
    def total(name):
        return f"sum(gpumond_{name}{{{CLUSTER}}})"

    def gpus(state):
        about = "In GPUs, over the last 5 minutes: two that are half idle count as one."
        about += NOTES.get(state, "")
        return stat(state.title(), f'sum({SPLIT}{{{CLUSTER},state="{state}"}})', about=about)

    def traffic(way):
        return f"sum(rate(gpumond_gpu_nvlink_{way}_bytes_total{{{CLUSTER}}}[$__rate_interval]))"

    def waste(title, *labels):
        expr = f"topk(20, {wasted_hours(labels, CLUSTER)})"
        return table(title, expr, labels, "GPU-hours", "Idle or waiting, in the range shown.")

    waited_for = ["job_id", "user", "node", "gpu", "kind", "cause"]
    states = f"sum by (state) ({SPLIT}{{{CLUSTER}}})"
    links = f"sum by (state) (gpumond_gpu_nvlink_links{{{CLUSTER}}})"
    utilization = f"avg(gpumond_gpu_utilization_ratio{{{CLUSTER}}})"
    flops = f"avg(gpumond_gpu_flops_ratio{{{CLUSTER}}})"
    ports_down = f"sum(1 - gpumond_port_up{{{CLUSTER}}})"
    rows = [
        [findings(CLUSTER)],
        [table("GPUs that their job waits for", suspects(CLUSTER), waited_for)],
        [
            stat("Nodes that answer", f'sum(up{{{CLUSTER},job="gpumond"}})'),
            stat("Nodes that do not", f'sum(1 - up{{{CLUSTER},job="gpumond"}})'),
            stat("GPUs read", total("gpu_up")),
            stat("GPUs only known to be busy", total("gpu_unsplit"), about=UNSPLIT),
        ],
        [gpus(state) for state in STATES],
        [
            lines("Utilization", {"mean": utilization}, "percentunit", "A waiting GPU reads 100%."),
            lines("FLOP utilization", {"mean": flops}, "percentunit", FLOPS),
            lines("Power", {"all GPUs": total("gpu_power_watts")}, "watt"),
            lines("Time split, in GPUs", {"{{state}}": states}),
        ],
        [
            lines("NVLink", {"sent": traffic("transmit"), "received": traffic("receive")}, "Bps"),
            lines("NVLinks by state", {"{{state}}": links}),
        ],
        *fault_rows(with_node(CLUSTER), *OF_NODES),
        [lines("Ports", {"up": total("port_up"), "down": ports_down}, about=PORTS)],
        [
            waste("Waste by job", "job_id", "user"),
            waste("Waste by user", "user"),
            waste("Waste by account or namespace", "account"),
        ],
    ]
    return dashboard("fleet", rows)


def node():
    here = f'{CLUSTER},node="$node"'

    def of(expr):
        return f"{expr} and on (cluster, instance) gpumond_info{{{here}}}"

    port, speed = "{{port}}", f"gpumond_port_speed_bytes_per_second{{{INSTANCES}}}"
    columns = ["gpu", "job_id", "user", "account", "partition"]
    jobs = f"group by ({', '.join(columns)}) ({of('gpumond_gpu_job_info')})"
    rows = [[findings(here)], [table("Jobs", jobs, columns), pods(INSTANCES)]]
    rows += gpu_rows(of, "GPU {{gpu}}")
    rows += fault_rows(lambda name, test: of(f"{name}{{{INSTANCES}}}{test}"), "GPU {{gpu}}", port)
    rows.append(
        [
            lines("Ports up", {port: of(f"gpumond_port_up{{{INSTANCES}}}")}, about=PORTS),
            lines("Port speed", {port: f"8 * {of(speed)}"}, "bps", PORTS),
        ]
    )
    chosen = variable("node", f"gpumond_info{{{CLUSTER}}}", "node")
    return dashboard("node", rows, chosen, instances(f"gpumond_info{{{here}}}"))


def job():
    def nodes(info):
        return f"on (cluster, instance) group_left (node) topk by (cluster, instance) (1, {info})"

    info = f'gpumond_info{{{CLUSTER},instance=~"$instance"}}'
    holds = f"gpumond_gpu_job_info{{{JOB}}}"
    held = f"(group by (cluster, instance, uuid, gpu) ({holds}) * {nodes(info)})"

    def of(expr):
        gpu = "(cluster, instance, uuid)"  # max, in case two scrape jobs read the node
        return f"{held} * on {gpu} group_left () max by {gpu} ({expr})"

    def own(name):
        return f"gpumond_job_{name}{{{JOB}}}"

    def by_node(expr):
        return f"max by (node) ({expr} * {nodes(info)})"

    def total(name):
        return f"sum(increase({own(f'{name}_total')}[$__range]))"

    def hours(state):
        about = in_range + NOTES.get(state, "")
        return stat(f"GPU-hours {state}", f"{total(f'gpu_{state}_seconds')} / 3600", about=about)

    in_range = "In the range shown."
    waited_for = "{{node}} GPU {{gpu}}: {{kind}} {{cause}}"
    cpus = {
        "{{node}} used": by_node(f"rate({own('cpu_seconds_total')}[$__rate_interval])"),
        "{{node}} allocated": by_node(own("cpus")),
    }
    memory = {
        "{{node}} used": by_node(own("host_memory_used_bytes")),
        "{{node}} limit": by_node(own("host_memory_limit_bytes")),
    }
    peak = f"max(max_over_time({own('host_memory_peak_bytes')}[$__range]))"
    rows = [
        [past_findings(nodes(f"last_over_time({info}[$__range])"))],
        [lines("GPUs that the job waits for", {waited_for: suspects(JOB)}), pods(JOB)],
        [
            stat("GPUs", f"count(group by (uuid) (last_over_time({holds}[$__range])))"),
            stat("GPU-hours", f"{total('gpu_allocated_seconds')} / 3600", about=in_range),
            stat("GPU-hours idle or waiting", wasted_hours([], JOB), about=in_range),
            stat("Energy", f"{total('energy_joules')} / 3600", "watth", in_range),
        ],
        [hours(state) for state in STATES],
        [
            stat("CPU-hours used", f"{total('cpu_seconds')} / 3600", about=in_range),
            stat("Peak host memory", peak, "bytes", "On any one node."),
        ],
        [lines("CPUs", cpus), lines("Host memory", memory, "bytes", "Without the page cache.")],
        *gpu_rows(of, "{{node}} GPU {{gpu}}"),
        *fault_rows(with_node(INSTANCES), *OF_NODES),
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
        "links": [OTHER_DASHBOARDS],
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
