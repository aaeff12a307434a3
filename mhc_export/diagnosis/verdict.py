"""Puts the measurements into words."""

from collections.abc import Iterator, Sequence

from mhc_export.diagnosis.report import (
    COLLAPSED_ABOVE,
    FP16_MAX,
    HEALTHY,
    Ablation,
    History,
    SiteSignals,
    Snapshot,
)

_RULED_BELOW = 0.1  # of the maximum entropy
_UNIFORM_WITHIN = 0.1
_STOCHASTIC_WITHIN = 0.1
_NEGLIGIBLE = 0.01  # a relative change of the output
_SAFE_HEADROOM = 8


def fp16_headroom(sites: Sequence[SiteSignals]) -> float | None:
    """Return how many times larger the streams could be before they overflow fp16."""
    if not all(site.finite for site in sites):
        return 0.0
    peak = max(site.peak or 0 for site in sites)
    return FP16_MAX / peak if peak else None


def verdict(snapshot: Snapshot) -> str:
    """Return one sentence that says whether, and from where, the streams are collapsed."""
    sites, first = snapshot.sites, snapshot.first_collapsed_site
    if broken := [index for index, site in enumerate(sites) if not site.finite]:
        return f"NOT FINITE: the streams hold NaN or infinity at {_site(sites, broken[0])}."
    if not any(site.differ for site in sites):
        return "COLLAPSED: the streams never differ."
    if first is not None:
        return (
            f"COLLAPSED from {_site(sites, first)}: "
            f"the mean cosine stays above {COLLAPSED_ABOVE} to the end."
        )
    cosine, (low, high) = sites[-1].cosine, HEALTHY
    if cosine is None:
        return "Not collapsed, but the likeness at the last site could not be measured."
    place = "above" if cosine > high else "below" if cosine < low else "within"
    return (
        f"Not collapsed: the mean cosine ends at {cosine:.2f}, "
        f"{place} the usual healthy range of {low} to {high}."
    )


def advice(
    snapshot: Snapshot, inputs: str, ablations: Sequence[Ablation], histories: Sequence[History]
) -> Iterator[str]:
    """Yield sentences on what else stands out, and on what to do about it."""
    if inputs == "random":
        yield "Random inputs say little about a trained model. Give real ones with --sample-inputs."
    yield from _about_likeness(snapshot, histories)
    yield from _about_mixing(snapshot.sites)
    yield from _about_worth(ablations)
    yield from _about_deployment(snapshot.sites)


def _site(sites: Sequence[SiteSignals], index: int) -> str:
    return f"site {index} ({sites[index].name})"


def _about_likeness(snapshot: Snapshot, histories: Sequence[History]) -> Iterator[str]:
    last = snapshot.sites[-1]
    for history in histories:
        if snapshot.collapsed and history.snapshots[-1].collapsed:
            sound = [i for i, earlier in enumerate(history.snapshots) if not earlier.collapsed]
            if sound and history.snapshots[-1] is snapshot:
                before, after = history.snapshots[sound[-1] : sound[-1] + 2]
                yield f"The collapse set in between {before.label} and {after.label}."
    if snapshot.collapsed or (last.cosine or 0) > HEALTHY[1]:
        yield (
            "To keep streams apart in training, add mhc_export.nn.orthogonality_loss, "
            "with init_near_identity and stream_optimizer. If the model was grown, grow it with "
            "grow_mhc(..., spread=0.9), and give stream_optimizer gate_lr=1e-2: streams that "
            "start as copies do not part at the rates of fine-tuning."
        )
    elif last.effective_streams is not None and last.effective_streams < 1.1:
        yield "The last streams lie on one line all the same: some are opposite, or zero."


def _about_mixing(sites: Sequence[SiteSignals]) -> Iterator[str]:
    def count(field: str, low: float, high: float) -> str:
        having = [site for site in sites if getattr(site, field) is not None]
        found = [site.name for site in having if low <= getattr(site, field) < high]
        return f"{len(found)} of {len(having)} sites" if len(found) > 1 else "".join(found)

    if where := count("pre_entropy", -1, _RULED_BELOW):
        yield f"For each token, one stream rules the pre gate at {where}."
    if where := count("post_entropy", -1, _RULED_BELOW):
        yield f"For each token, one stream takes the sublayer's whole output at {where}."
    if where := count("from_uniform", 0, _UNIFORM_WITHIN):
        yield f"The mixing matrix is nearly uniform at {where}, which draws the streams together."
    sites = [site for site in sites if site.sinkhorn_rounds]
    if where := count("from_doubly_stochastic", _STOCHASTIC_WITHIN, float("inf")):
        yield f"Sinkhorn has not converged at {where}: more rounds would change the model too."


def _about_worth(ablations: Sequence[Ablation]) -> Iterator[str]:
    for ablation in ablations:
        change = ablation.relative_change
        if ablation.action == "average" and ablation.site is None and change is not None:
            text = f"Averaging the streams at every site changes the output by {change:.1%}"
            if ablation.top1_agreement is not None:
                text += f", and {1 - ablation.top1_agreement:.1%} of its top-1 choices"
            yield text + (": one stream would nearly do." if change < _NEGLIGIBLE else ".")


def _about_deployment(sites: Sequence[SiteSignals]) -> Iterator[str]:
    headroom = fp16_headroom(sites)
    if headroom == 0:
        yield "Check the weights and inputs for NaN. If the model is fp16, try --dtype bf16."
    elif headroom is not None:
        text = f"The streams peak at {FP16_MAX / headroom:.3g}"
        if headroom < 1:
            yield f"{text}, which overflows fp16. Deploy in bf16 or fp32."
        elif headroom < _SAFE_HEADROOM:
            yield f"{text}, only {headroom:.1f}× below fp16's limit. Prefer bf16."
        else:
            yield f"{text}, which is {headroom:,.0f}× below fp16's limit on these inputs."
    if errors := sinkhorn_errors(sites):
        rounds = max(errors)
        yield (
            f"Cutting Sinkhorn from {max(site.sinkhorn_rounds or 0 for site in sites)} rounds to "
            f"{rounds} would move entries of C by up to {errors[rounds]:.2g}."
        )


def sinkhorn_errors(sites: Sequence[SiteSignals]) -> dict[int, float]:
    """Return, for each count of rounds, the largest change to an entry of C at any site."""
    worst: dict[int, float] = {}
    for site in sites:
        for rounds, error in site.sinkhorn_errors.items():
            if error is not None:
                worst[rounds] = max(worst.get(rounds, 0.0), error)
    return worst
