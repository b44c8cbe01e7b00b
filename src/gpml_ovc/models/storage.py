"""A `State` as named tensors, for `state_dict`, pickling and moving between devices."""

from collections.abc import Mapping
from dataclasses import astuple

import torch
from torch import Tensor

from ..ovc.algebra import Moments, Sums
from ..ovc.rows import Rows
from ..ovc.stream import Stream
from ..ovc.summary import Basis, Summary
from .memory import Archive, Memory
from .module_prior import ModulePrior
from .state import State, Tally

FORMAT_VERSION = 1


def as_bytes(text: str, like: Tensor) -> Tensor:
    return like.new_tensor(list(text.encode()), dtype=torch.uint8)


def as_text(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()


def check(tensors: Mapping[str, Tensor], width: int) -> list[str]:
    """Refuse saved state that cannot be read. Returns the signature of its modules."""
    if (version := int(tensors["version"])) > FORMAT_VERSION:
        raise ValueError(
            f"Expected saved state of format {FORMAT_VERSION} or older, but got format {version}. "
            "Upgrade gpml_ovc."
        )
    if (saved := tensors["like"].shape[-1]) != width:
        raise ValueError(
            f"Expected the state of a model with {width} input columns, but got one with {saved}. "
            "Build the model on data of that width; it may have no rows."
        )
    return as_text(tensors["signature"]).split("\n")


def check_signature(saved: list[str], ours: list[str]) -> None:
    """Refuse state that was made under another kernel, mean, likelihood or transform."""
    if saved != ours:
        raise ValueError(
            f"Expected state saved with {sorted(set(ours) - set(saved)) or 'no other modules'}, "
            f"but it was saved with {sorted(set(saved) - set(ours)) or 'none of those'}. Build the "
            f"model with the modules that the saved one had."
        )


def is_extended_by(saved: Mapping[str, Tensor], x: Tensor) -> bool:
    """Whether a saved model had only ever absorbed rows, and inputs `x` are those and more."""
    if "archive.c" in saved or "conditioned.0.x" in saved or saved["counts"][-1]:
        return False
    parts = [saved[name].to(x) for name in ("memory.x", "recent.x") if len(saved[name])]
    is_shorter = sum(map(len, parts)) < len(x)
    return is_shorter and len(torch.cat([x, *parts]).unique(dim=0)) == len(x.unique(dim=0))


def pack(state: State) -> dict[str, Tensor]:
    """All that `unpack` needs besides the prior. Factors of the kernel are left to recompute."""
    stream, memory, like = state.stream, state.memory, state.basis.inputs
    tensors = {
        "inducing_points": like,
        "mean": stream.summary.moments.mean,
        "root": stream.summary.moments.root,
        "counts": like.new_tensor([stream.blank, memory.count, *astuple(state.tally)]),
        "memory.numbers": memory.numbers,
        **memory.rows.named("memory."),
        **stream.recent.named("recent."),
    }
    for i, rows in enumerate(state.conditioned):
        tensors |= rows.named(f"conditioned.{i}.")
    if memory.archive is not None:
        tensors |= {
            "archive.inducing_points": memory.archive.basis.inputs,
            "archive.c": memory.archive.sums.c,
            "archive.C": memory.archive.sums.C,
            "archive.level": memory.archive.level,
            "archive.precision": memory.archive.precision,
        }
    return tensors


def unpack(tensors: Mapping[str, Tensor], prior: ModulePrior) -> State:
    """The state that `pack` described, on the prior's device."""
    device = prior.scale.device
    tensors = {name: tensor.to(device, torch.float64) for name, tensor in tensors.items()}
    blank, count, seen, skipped, with_noise, total_noise, removed = tensors["counts"].tolist()
    basis = Summary.of_nothing(prior, tensors["inducing_points"]).basis
    summary = Summary(basis, Moments(tensors["mean"], tensors["root"]))
    archive = None
    if "archive.c" in tensors:
        points = tensors["archive.inducing_points"]
        archive = Archive(
            basis if points.equal(basis.inputs) else Basis.at(prior, points),
            Sums(tensors["archive.c"], tensors["archive.C"]),
            tensors["archive.level"],
            tensors["archive.precision"],
        )
    held = Rows.from_named(tensors, "memory.")
    return State.of(
        prior,
        Stream.of(summary, Rows.from_named(tensors, "recent."), bool(blank)),
        Memory(held, tensors["memory.numbers"].long(), int(count), archive),
        Tally(int(seen), int(skipped), int(with_noise), total_noise, int(removed)),
        Rows.sequence_from_named(tensors, "conditioned."),
    )
