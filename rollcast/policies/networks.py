"""ONNX files, PyTorch exports and PyTorch modules: networks from observations to actions, or to their scores."""

import copy
import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast import usercode
from rollcast.core.errors import InputError, brief
from rollcast.core.layout import Layout, each_array
from rollcast.core.records import Array
from rollcast.policies.interface import Context
from rollcast.policies.sampling import choose
from rollcast.policies.weights import load_module

ONNX_TYPES = {"float": "float32", "double": "float64"}


class NetworkPolicy(ABC):
    """The first output is the action. For Discrete(n) it may be n logits or Q-values instead."""

    respects_active = True
    fixed_rows: int | None = None  # where the network was exported for one batch size

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], deterministic: bool) -> None:
        self._space, self._deterministic = action_space, deterministic
        layout = Layout(observation_space)
        try:
            outputs = self._outputs(layout.tree(layout.blank(2)), 2)
        except Exception as error:
            raise InputError(
                f"The network does not take observations of {observation_space}. Is it a policy for another "
                f"environment? {brief(error)}"
            ) from None
        size = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
        self._scores = outputs.dtype.kind == "f" and outputs.shape[1:] == (size,)
        if not (deterministic or self._scores):
            raise InputError("This network gives actions, not logits, so there is nothing to draw. Drop --stochastic.")

    @abstractmethod
    def forward(self, observations: Any) -> Array: ...

    def _outputs(self, observations: Any, rows: int) -> Array:
        if not (size := self.fixed_rows) or size == rows:
            return self.forward(observations)
        batches = np.arange(-(-rows // size) * size).reshape(-1, size) % rows
        return np.concatenate([self.forward(each_array(lambda a, b=b: a[b], observations)) for b in batches])[:rows]

    def act(self, observations: Any, context: Context) -> Array:
        outputs, space = self._outputs(observations, len(context.active)), self._space
        if self._scores and isinstance(space, spaces.Discrete):
            return np.asarray(
                (outputs.argmax(axis=1) if self._deterministic else choose(outputs, context)) + space.start
            )
        if isinstance(space, spaces.Box) and outputs.shape[1:] == space.shape:
            return outputs.clip(space.low, space.high)
        return outputs


class OnnxPolicy(NetworkPolicy):
    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        files: list[tuple[str, bytes]],
        deterministic: bool,
        device: str,
    ) -> None:
        runtime = usercode.require("onnxruntime", "An .onnx policy")
        options, providers = runtime.SessionOptions(), ["CPUExecutionProvider"]
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if device != "cpu":
            if "CUDAExecutionProvider" not in runtime.get_available_providers():
                raise InputError("This ONNX Runtime cannot use a GPU. Install onnxruntime-gpu in its place.")
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(device.partition(":")[2] or 0)}))  # type: ignore[arg-type]
        (name, model), *self._data = files
        for file, content in self._data:
            options.add_external_initializers_from_files_in_memory([file], [content], [len(content)])
        try:
            self._session = runtime.InferenceSession(model, options, providers=providers)
        except Exception as error:
            raise InputError(f"{name} is cut off, or is not an ONNX model. Export it again. {brief(error)}") from None
        types = {each.name: each.type.removeprefix("tensor(").rstrip(")") for each in self._session.get_inputs()}
        self._types = {name: ONNX_TYPES.get(kind, kind) for name, kind in types.items()}
        rows = self._session.get_inputs()[0].shape[0]
        self.fixed_rows = rows if isinstance(rows, int) else None
        super().__init__(observation_space, action_space, deterministic)

    def forward(self, observations: Any) -> Array:
        if not isinstance(observations, Mapping):
            observations = dict(
                zip(self._types, observations if isinstance(observations, tuple) else [observations], strict=False)
            )
        inputs = {name: observations[name].astype(kind, copy=False) for name, kind in self._types.items()}
        return np.asarray(self._session.run(None, inputs)[0])


def torch_device(device: str) -> str:
    torch = usercode.require("torch", "A PyTorch policy")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"PyTorch cannot use the device {device!r} here ({error}). Use cpu, or a build with CUDA."
        ) from None
    return device


class TorchPolicy(NetworkPolicy):
    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], module: Any, deterministic: bool, device: str
    ) -> None:
        self._torch, self._device = usercode.require("torch", "A PyTorch policy"), torch_device(device)
        self.module = (
            self._load(module)
            if isinstance(module, bytes)
            else copy.deepcopy(usercode.resolve(module)).to(device).eval()
        )
        self._float = next((each.dtype for each in self.module.parameters()), self._torch.float32)
        super().__init__(observation_space, action_space, deterministic)

    def _load(self, content: bytes) -> Any:
        from torch.export.passes import move_to_device_pass

        logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback before it raises
        try:
            program = move_to_device_pass(self._torch.export.load(io.BytesIO(content)), self._device)
        except Exception as error:
            raise InputError(f"The .pt2 file is cut off, or is not from torch.export.save. {brief(error)}") from None
        first = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
        rows = first.meta["val"].shape[0]
        self.fixed_rows = rows if isinstance(rows, int) else None
        return program.module()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        load_module(self.module, weights)

    def _tensor(self, array: Array) -> Any:
        return self._torch.as_tensor(array, dtype=self._float if array.dtype.kind == "f" else None, device=self._device)

    def forward(self, observations: Any) -> Array:
        with self._torch.inference_mode():
            outputs = self.module(each_array(self._tensor, observations))
        first = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return np.asarray((first.float() if first.is_floating_point() else first).cpu().numpy())
