"""From the tensors of a live PEFT model to those of one adapter's folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from anyshard._documents.catalog import Catalog
from anyshard._errors import blame, list_some
from anyshard._formats.huggingface.carried import Carried, shapes_of
from anyshard._formats.huggingface.folder import ADAPTER_CONFIG
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._sources.problems import report
from anyshard._transforms.expressions import Expressions, stored
from anyshard._transforms.sizes import Config, parse_config

_BASE = "base_model.model."
# Their files hold saved tensors under other names. For other kinds, PEFT computes or shares some.
_RENAMED = (
    *("LORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "HRA", "FOURIERFT", "LN_TUNING", "MISS"),
    *("BEFT", "C3A", "DEFT", "DELORA", "GLORA", "GRALORA", "HIRA", "LILY", "OSF", "PACA", "PEANUT"),
    *("PSOFT", "ROAD", "SUPERTUNING", "WAVEFT"),
    *("TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING"),
)
# If one has an adapter, its vocabulary may have grown, and so PEFT writes its weight too.
_EMBEDDINGS = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")


class Adapter(NamedTuple):
    config: str
    change: Repacking


def adapter_in(catalog: Catalog, carried: Carried) -> Adapter | None:
    """The first whose tensors are there, which is the active one unless that was left out."""
    shapes = shapes_of(catalog)
    found = {
        name: own
        for name, (_, prefix) in carried.adapters.items()
        if (own := own_names(shapes, name, prefix))
    }
    if not found:
        return None
    name, *others = found
    with blame(file=ADAPTER_CONFIG):
        config = parse_config(text := carried.adapters[name][0])
    if config.get("peft_type") not in _RENAMED or config.get("prefix_projection"):
        report(f"only PEFT can make this {config.get('peft_type')} adapter of the saved tensors")
        return None
    if others:
        report(f"only the adapter {name!r} is written; for {others[0]!r}, exclude '*.{name}.*'")
    names = _of_the_base(shapes, found[name], config) | found[name]
    theirs = {old for own in found.values() for old in own}
    if lost := [
        repr(info.name)
        for info in catalog.tensors.values()
        if info.trainable and not any(n in names or n in theirs for n in (info.name, *info.aliases))
    ]:
        report(f"an adapter has no place for {list_some(lost, 3)}, which the job was training")
    # transformers' own `add_adapter` leaves the model unwrapped.
    is_wrapped = any(each.startswith(("base_model.", "prompt_")) for each in names)
    base = "" if is_wrapped else _BASE
    results: Expressions = {base + new: stored(old, shapes[old]) for old, new in names.items()}
    return Adapter(text, Repacking.giving(results, shapes))


def own_names(shapes: Mapping[str, object], adapter: str, prefix: str) -> dict[str, str]:
    """Each with its name in the folder, which does not have the adapter's."""
    own = re.escape(adapter)
    rules = [
        (rf"prompt_encoder\.{own}\..+", "prompt_embeddings"),
        (rf"(.+)\.modules_to_save\.{own}(\..+)", r"\1\2"),
        (rf"(.+\.lora_magnitude_vector)\.{own}\.weight", r"\1"),
        (rf"(.+\.trainable_tokens_delta)\.{own}", r"\1"),
        (rf"(.+\.{re.escape(prefix or '.')}\w*)\.{own}(\..+|)", r"\1\2"),
    ]
    found = {}
    for name in [name for name in shapes if adapter in name and "tokens_original" not in name]:
        matches = ((re.fullmatch(pattern, name), new) for pattern, new in rules)
        if new := next((match.expand(new) for match, new in matches if match), None):
            found[name] = new
    return found


def _of_the_base(
    shapes: Mapping[str, object], own: Mapping[str, str], config: Config
) -> dict[str, str]:
    """The biases that the adapter trains, and the embeddings that it adapts."""
    adapted = {name.rsplit(".", depth)[0] for name in own.values() for depth in (1, 2)}
    which = str(config.get("bias"))

    def is_wanted(name: str) -> bool:
        is_adapted = name.rpartition(".base_layer.")[0] in adapted
        if not name.endswith(".bias") or ".modules_to_save." in name:
            return is_adapted and name.endswith(_EMBEDDINGS)
        return which == "all" or (is_adapted and which.endswith("_only"))

    return {name: name for name in filter(is_wanted, shapes)}
