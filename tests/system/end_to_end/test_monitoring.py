"""The chart's queries and the manual's metrics, against what running services export."""

import itertools
import json
import re

import promql_parser as promql
import pytest
from prometheus_client.samples import Sample

from chiasm.runtime.host.machine import free_port
from tests.support.chart import CHART, EVERYTHING_ON, of_kind, render
from tests.support.photos import noise, user
from tests.support.processes import wait_until
from tests.support.prometheus import Prometheus

pytestmark = [pytest.mark.engine, pytest.mark.kubernetes]

# What Prometheus and the chart's PodMonitor add. `chiasm serve` adds `service` itself.
TARGET_LABELS = {"namespace": "default", "chiasm_release": "chiasm", "pod": "any"}


@pytest.fixture(scope="module")
def samples(tiny_stack):
    stack = tiny_stack("smolvlm")
    stack.chat(user(noise((64, 64), 77), detail="low"), extra={"ignore_eos": True})
    return [*stack.metrics(), Sample("up", {"service": "gateway"}, 1)]


def problems(query, samples):
    selectors, grouped_by = [], set()

    def visit(node):
        if isinstance(node, promql.MatrixSelector):
            selectors.append(node.vector_selector)
        elif isinstance(node, promql.VectorSelector):
            selectors.append(node)
        elif isinstance(node, promql.AggregateExpr) and node.modifier:
            grouped_by.update(node.modifier.labels)

    promql.walk(promql.parse(query), visit)
    assert selectors
    for selector in selectors:
        matchers = selector.matchers.matchers
        wanted = {m.name: m.value for m in matchers if m.op == promql.MatchOp.Equal}
        series = (s.labels | TARGET_LABELS for s in samples if s.name == selector.name)
        names = grouped_by | {matcher.name for matcher in matchers}
        if not any(
            wanted.items() <= labels.items() and names <= labels.keys() for labels in series
        ):
            yield str(selector)


def test_every_query_of_the_chart_finds_series(samples):
    documents = render("values-kimi-vl.yaml", EVERYTHING_ON)
    (dashboard,) = of_kind(documents, "ConfigMap")["dashboard"]["data"].values()
    queries = [panel["targets"][0]["expr"] for panel in json.loads(dashboard)["panels"]]
    (group,) = of_kind(documents, "PrometheusRule")["alerts"]["spec"]["groups"]
    queries += [rule["expr"] for rule in group["rules"]]
    for scaler in of_kind(documents, "ScaledObject").values():
        for query in (trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]):
            queries.append(query.replace('"prefill"', '"decoder"'))  # which has the same metrics

    assert len(queries) > 20
    assert [problem for query in queries for problem in problems(query, samples)] == []


@pytest.mark.parametrize(
    "query",
    [
        "chiasm_requests",
        'vllm:num_requests_waiting{model="x"}',
        'chiasm_budget_used{budget="requests"}',
        "sum by (tier) (rate(chiasm_requests_total[5m]))",
    ],
)
def test_the_check_notices_a_wrong_name_label_or_value(samples, query):
    assert list(problems(query, samples))


def test_a_busy_pool_with_no_backlog_is_seen_to_be_busy(tiny_stack, tmp_path):
    stack, documents = tiny_stack("smolvlm"), render(values=EVERYTHING_ON)
    triggers = of_kind(documents, "ScaledObject")["decoder"]["spec"]["triggers"]
    queries = {trigger["name"]: trigger["metadata"]["query"] for trigger in triggers}
    long = {"n": 3, "temperature": 1, "max_tokens": 2000, "extra": {"ignore_eos": True}}
    seeds = itertools.count(1000)

    def is_seen():
        stack.chat(user(noise((64, 64), next(seeds)), detail="low"), max_tokens=1)
        return all(sum(prometheus.values(queries[name])) for name in ("encoding", "prefill"))

    with stack.chat(user("Go on."), stream=True, **long):
        wait_until(lambda: stack.metric("vllm:num_requests_running") == 3)
        with Prometheus(tmp_path, {stack.port: TARGET_LABELS}) as prometheus:
            prometheus.wait_ready()
            wait_until(is_seen, 120)
            signals = {name: prometheus.values(query) for name, query in queries.items()}
    (backlog,), (sequences,), (cache,) = map(signals.get, ("backlog", "sequences", "kv-cache"))
    assert backlog < 1
    assert 3 <= sequences <= 4
    assert 0 < cache < 1


def test_an_alert_tells_of_a_release_whose_gateways_are_all_down(tiny_stack, tmp_path):
    documents = render(values=EVERYTHING_ON)
    rules = of_kind(documents, "PrometheusRule")["alerts"]["spec"]["groups"]
    ours, alert = TARGET_LABELS | {"service": "gateway"}, 'ALERTS{alertname="ChiasmGatewaysDown"}'
    # One gateway is down, and the other is this release's or another's.
    for labels, expected in ((ours, []), (ours | {"chiasm_release": "other"}, [1])):
        (folder := tmp_path / labels["chiasm_release"]).mkdir()
        targets = {tiny_stack("smolvlm").port: labels, free_port(): ours}
        with Prometheus(folder, targets, rules) as prometheus:
            prometheus.wait_ready()
            wait_until(lambda: prometheus.values("max(count_over_time(up[1m])) > 3"), 60)
            assert prometheus.values(alert) == expected


def test_the_manual_lists_the_metrics_that_are_exported(tiny_stack):
    page = tiny_stack("smolvlm").http.get("/metrics").text
    exported = set(re.findall(r"# TYPE (chiasm_(?!process_)\w+)", page))
    manual = (CHART.parents[2] / "docs/operations.md").read_text()
    assert set(re.findall(r"`(chiasm_(?!process_)\w+)", manual)) == exported
