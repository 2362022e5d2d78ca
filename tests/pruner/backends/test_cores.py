import os

import pytest
from onnx import TensorProto, helper

from infoprune.backends.onnxruntime.session import session_of


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs Linux, 2 cores")
def test_a_process_that_may_use_one_core_starts_no_more_threads():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    sessions, cores = [session_of(model.SerializeToString(), 1)], os.sched_getaffinity(0)
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    os.sched_setaffinity(0, {min(cores)})
    try:
        sessions.append(session_of(model.SerializeToString(), None))
    finally:
        os.sched_setaffinity(0, cores)
    assert set(os.listdir("/proc/self/task")) <= before  # noqa: PTH208
