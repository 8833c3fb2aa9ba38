"""Run a batch on a two-node Ray cluster on loopback, kill the worker node mid-run, and print the outcome as JSON.

It is a script because Ray reads its environment on import. Usage: two_nodes.py MODEL OUTPUT_DIRECTORY
"""

import json
import os
import sys
from threading import Timer

import psutil

import cruxlocal

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, and no probe of a public address for the node's own
    "OMP_NUM_THREADS": "1",
}
QUESTIONS = [f"Will it rain on day {day}?" for day in range(1, 7)]


def start_cluster():
    from ray._private.node import Node
    from ray._private.ray_constants import ENABLE_RAY_CLUSTER
    from ray.cluster_utils import Cluster

    assert not ENABLE_RAY_CLUSTER
    # Even with the dashboard and usage statistics off, this server asks three clouds' metadata addresses where it is.
    Node.start_api_server = lambda *_, **__: None
    # The GPUs are only counted. A stated number of TPUs keeps Ray from asking a metadata server about them.
    node_options = {
        "node_ip_address": "127.0.0.1",
        "num_gpus": 1,
        "resources": {"TPU": 0},
        "include_log_monitor": False,
    }
    cluster = Cluster(enable_token_auth=False)
    cluster.add_node(
        **node_options, include_dashboard=False, no_monitor=True, _system_config={"health_check_period_ms": 500}
    )
    return cluster, cluster.add_node(**node_options)


def get_socket_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    process_ids = {process.pid for process in processes}
    connections = [connection for connection in psutil.net_connections() if connection.pid in process_ids]
    return {address.ip for connection in connections for address in (connection.laddr, connection.raddr) if address}


def main(model, output_directory):
    cluster, worker = start_cluster()
    notes = []
    socket_addresses = set()

    class NodeKillingProgress(cruxlocal.Progress):
        def note(self, message):
            notes.append(message)
            if message.startswith("2 of"):
                socket_addresses.update(get_socket_addresses())
                Timer(0.2, cluster.remove_node, (worker, False)).start()

    model_options = {"model": model, "reranker": "generator", "min_accuracy": 0, "calibration_examples": 100}
    try:
        result = cruxlocal.batch(
            QUESTIONS,
            out=output_directory,
            n=2,
            max_tokens=16,
            ray=cluster.address,
            progress=NodeKillingProgress(),
            **model_options,
        )
    finally:
        cluster.shutdown()
    print(json.dumps({"notes": notes, "addresses": sorted(socket_addresses), "items": result.model_dump()["items"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
