"""opweld as an `onnx.backend`: `opweld.backend.prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opweld.errors import InputError, OptionError
from opweld.formats.source import ModelLike
from opweld.ir.operators import OPSET
from opweld.options import SessionOptions
from opweld.session.inference import InferenceSession


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, in the model's order, or the only one by itself."""
        if not isinstance(inputs, Mapping):
            names = [item.name for item in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InputError(f"inputs has {len(values)} values; expected one for each of {names}")
            inputs = dict(zip(names, values, strict=True))
        results = base.namedtupledict("Outputs", [item.name for item in self.session.get_outputs()])
        return results(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(
        cls, model: ModelLike, device: str = "CPU", options: SessionOptions | None = None, **kwargs: Any
    ) -> PreparedModel:
        if not cls.supports_device(device):
            raise OptionError(f"device is {device!r}; opweld runs on the CPU, so expected 'CPU'")
        return PreparedModel(InferenceSession(model, options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at the opset `opset_version` or else the newest."""
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in feeds.items()}
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", OPSET))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
