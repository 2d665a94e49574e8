"""Conversion of the JSON documents of earlier format versions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def _iterate_objects(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every encoded object of a built-in class under ``node``."""
    if isinstance(node, dict) and "class" in node:
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _iterate_objects(child)


def _infer_kind(fit_fields: dict[str, Any]) -> str:
    loss = fit_fields["estimate"]["fields"]["loss"]
    if fit_fields["spec"]["class"] == "CurveSpec":
        return "robust_nonlinear" if loss["class"] == "Rescaled" else "nonlinear"
    if loss["class"] == "Hinged":
        return "quantile" if loss["fields"]["epsilon"] is None else "support_vector"
    return {"Likelihood": "likelihood", "Rescaled": "robust", "Softmax": "multinomial", "Mistakes": "perceptron"}[
        loss["class"]
    ]


def _encode_object(tag: str, **fields: Any) -> dict[str, Any]:
    return {"class": tag, "fields": fields}


def _group_estimate_fields(fields: dict[str, Any]) -> None:
    """Move the optional fields of a version 2 estimate into their records."""
    directions, unbounded = fields.pop("directions"), fields.pop("unbounded")
    separated, lost_rank = fields.pop("separated"), fields.pop("lost_rank", 0)
    sp, bandwidths, cycles = fields.pop("sp"), fields.pop("bandwidths", []), fields.pop("cycles", [])
    on_boundary, decrement, updates = fields.pop("on_boundary"), fields.pop("gap", None), fields.pop("updates", 0)
    if directions is not None:
        fields["separation"] = _encode_object(
            "Separation", directions=directions, unbounded=unbounded, observation_count=separated, lost_rank=lost_rank
        )
    if sp is not None:
        fields["smoothing"] = _encode_object("SmoothingEstimate", sp=sp, bandwidths=bandwidths, cycles=cycles)
    if fields["loss"].get("class") == "Mistakes":
        fields["details"] = _encode_object("PerceptronDetails", update_count=updates, may_be_separable=bool(separated))
    elif decrement is not None:
        fields["details"] = _encode_object("DescentDetails", newton_decrement=decrement)
    elif on_boundary:
        fields["details"] = _encode_object("LikelihoodDetails", on_boundary=True)


def _migrate_version_2(document: Any) -> Any:
    """Record each fit's kind, group its estimate's fields, and remove two fields that were always null."""
    for encoded in _iterate_objects(document["model"]):
        if encoded["class"] == "Fit":
            encoded["fields"].pop("data", None)
            encoded["fields"]["kind"] = {"kind": _infer_kind(encoded["fields"])}
        elif encoded["class"] == "Estimate":
            _group_estimate_fields(encoded["fields"])
        elif encoded["class"] == "Function":
            encoded["fields"].pop("own", None)
    return document


MIGRATIONS: dict[int, Callable[[Any], Any]] = {  # by version: from its document to that of the next version
    1: lambda document: document,  # version 2 only adds classes, and fields that have defaults
    2: _migrate_version_2,
}
