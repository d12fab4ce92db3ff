"""`python -m tests.engine.node ADDRESS`: a worker node on loopback, as Ray's own tests add one."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    parameters = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=2,
        num_gpus=0,
        object_store_memory=100 * 2**20,
        include_log_monitor=False,
        dashboard_agent_listen_port=None,
    )
    node = Node(parameters, head=False)
    signal.pause()
