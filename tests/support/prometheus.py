"""A real Prometheus, which scrapes once a second."""

import json
from contextlib import suppress

import httpx

from chiasm.runtime.host.machine import free_port
from tests.support.kubernetes import tool
from tests.support.processes import Process


class Prometheus(Process):
    def __init__(self, folder, targets, rules=()):
        """`targets` has the labels for each port, as the chart's PodMonitor would add them."""
        static = [{"targets": [f"127.0.0.1:{p}"], "labels": own} for p, own in targets.items()]
        job = {"job_name": "chiasm", "honor_labels": True, "static_configs": static}
        config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
        config |= {"scrape_configs": [job], "rule_files": ["rules.json"]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "rules.json").write_text(json.dumps({"groups": list(rules)}))
        address = f"127.0.0.1:{free_port()}"
        self.http = httpx.Client(base_url=f"http://{address}")
        files = [f"--config.file={folder}/config.json", f"--storage.tsdb.path={folder}/data"]
        super().__init__([tool("prometheus"), *files, f"--web.listen-address={address}"])

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/-/ready").is_success

    def values(self, query):
        reply = self.http.get("/api/v1/query", params={"query": query}).raise_for_status()
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]
