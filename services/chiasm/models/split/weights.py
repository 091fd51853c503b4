"""A checkpoint's tensors, as one of vLLM's classes sees them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer
from vllm.model_executor.utils import get_packed_modules_mapping

Weights: TypeAlias = Iterable[tuple[str, Tensor]]
WEIGHT_SCALES = (".weight_scale", ".weight_scale_inv", ".scales")


def leave_out(model: nn.Module, name: str) -> None:
    """Frees a module's memory. Its tensors are then skipped, and calling it raises."""
    *parents, own = name.split(".")
    parent = model
    for step in parents:
        parent = getattr(parent, step)
        if isinstance(parent, StageMissingLayer):
            return
    if not isinstance(module := getattr(parent, own), StageMissingLayer):
        setattr(parent, own, StageMissingLayer(name, module.to("meta")))


class Layers:
    """A model's layers, by the names that they have in a checkpoint."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        # In an encoder, some classes lose the names of the parts that they have left out.
        self.language = {*getattr(model, "_language_model_names", ())} | {
            name
            for name, module in self._modules.items()
            if isinstance(module, StageMissingLayer) and module.stage_name == "language_model"
        }
        self._towers = [
            f"{name}."
            for name, module in self._modules.items()
            if list(dict(module.named_children())) == ["vision_model"]
        ]
        packed = get_packed_modules_mapping(model) | {
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }
        self._fused = [(part, whole) for whole, parts in packed.items() for part in parts]

    def own_name(self, tensor: str) -> str | None:
        """The tensor's name in the model, or None if the model skips it."""
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        return mapper.map_name(tensor) if mapper else tensor

    def is_for_encoders(self, tensor: str) -> bool:
        """Whether it is outside the language model. So are loose ones, such as separators."""
        name = self.own_name(tensor)
        if name is None or "lm_head" in name.split(".") or not self.language:
            return False
        return not name.startswith(tuple(f"{part}." for part in self.language))

    def as_published(self, tensor: str) -> str:
        """`save_pretrained` doubles a language model's "model", and leaves out the "vision_model"
        of a SigLIP or a CLIP. vLLM knows only the names that were published."""
        tensor = tensor.replace("language_model.model.model.", "language_model.model.")
        own = self.own_name(tensor) or ""
        for tower in self._towers:
            rest = own.removeprefix(tower)
            if rest != own and not rest.startswith("vision_model.") and tensor.endswith(rest):
                return f"{tensor.removesuffix(rest)}vision_model.{rest}"
        return tensor

    def layer_of(self, tensor: str) -> nn.Module | None:
        """The module that takes the tensor, or the stand-in for a part that this stage lacks."""
        path = (self.own_name(tensor) or "").split(".")[:-1]
        fused = [[*path[:-1], whole] for part, whole in self._fused if [part] == path[-1:]]
        for steps in (path, *fused):
            if steps and (layer := self._modules.get(".".join(steps))) is not None:
                return layer  # type: ignore[no-any-return]
        parents = (self._modules.get(".".join(path[:end])) for end in range(1, len(path)))
        return next((p for p in parents if isinstance(p, PPMissingLayer | StageMissingLayer)), None)


def load_checked(
    model: Any, load: Callable[[Weights], set[str] | None], weights: Weights, config: Any
) -> set[str] | None:
    """Loads the weights, and refuses what vLLM would let pass: a layer that gets no weight or no
    scales, one whose tensor would be cut to fit, and a bias that would be dropped."""
    layers, sizes = Layers(model), Counter[nn.Module]()
    weights = ((layers.as_published(name), tensor) for name, tensor in weights)

    def checked() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if isinstance(layer := layers.layer_of(name), LinearBase):
                if name.endswith(".bias") and layer.bias is None and tensor.any():
                    raise ValueError(f"vLLM would drop {name}, as config.json names no such bias")
                sizes[layer] += tensor.numel() if name.endswith(".weight") else 0
                if sizes[layer] > layer.input_size * layer.output_size:
                    raise ValueError(f"vLLM would cut {name}, as config.json makes it smaller")
            yield name, tensor

    loaded = load(weights if config.quantization else checked())
    if loaded is None:
        return None
    has_scales = bool(config.model_arch_config.quantization_config)
    # By identity, since a parameter can have several names, as those of shared experts do.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    filled = {id(parameters.get(name)) for name in loaded}
    for layer_name, layer in model.named_modules():
        if not isinstance(layer, LinearBase | VocabParallelEmbedding):
            continue
        for name in (n for n, p in layer.named_parameters(layer_name) if id(p) not in filled):
            if has_scales and name.endswith(WEIGHT_SCALES):
                raise ValueError(
                    f"the quantization_config covers {layer_name}, "
                    "but the checkpoint has no scales for it"
                )
            if not config.quantization and name.endswith(".weight") and not sizes[layer]:
                raise ValueError(f"the checkpoint has no tensor for {name}")
    return loaded
