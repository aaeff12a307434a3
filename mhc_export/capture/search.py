"""Finds every unfused op in a graph, and the near misses."""

from collections.abc import Iterator
from contextlib import suppress

from torch.fx import Node

from mhc_export.capture import aten, layouts, misses
from mhc_export.capture.algebra import AxesError, NoMatchError
from mhc_export.capture.assembly import IncompleteError, match_fixed_head, match_site
from mhc_export.capture.candidates import Candidate, candidates
from mhc_export.capture.facts import Facts
from mhc_export.capture.finite import refuse_broken_weights
from mhc_export.capture.match import Match
from mhc_export.capture.misses import Miss
from mhc_export.capture.posts import Post, Sums, find_sums, match_alone
from mhc_export.capture.reading import Reading, Readings
from mhc_export.spec import Slot


def search(facts: Facts) -> tuple[list[Match], dict[Node, str]]:
    """Return the matches, and a map from the node that stopped each near miss to the reason."""
    readings, found = _read_candidates(facts)
    sums = find_sums(facts, readings)
    posts: dict[Post, Match] = dict(sums.alone)
    mixes: list[Match] = []  # POSTs of which the graph has only Cᵀ · R
    # Sites are keyed by their projection, since both the streams and their norm can lead to it.
    sites: dict[Node, tuple[Reading, Match]] = {}
    failures: dict[Reading, NoMatchError] = {}

    def key(reading: Reading) -> Node:
        """Return the node that identifies a site: its projection, or else its streams."""
        return found[reading].projection if reading in found else reading.root

    mixed = {post.streams for post in sums.posts}
    claimed: set[Node] = set()  # the gates' nodes, of sites that were found from their POST

    def attempt(reading: Reading) -> None:
        """Try to match the reading as a site, and record the matches or the failure."""
        own = sums.own.get(reading)
        if own or (reading in found and found[reading].resembles_mhc):
            refuse_broken_weights(facts, (own or reading).region.constants)
        if (key(reading) in sites or key(reading) in claimed) and not own:
            return
        try:
            site, *after = match_site(reading, sums, readings.gates)
        except NoMatchError as error:
            failures[reading] = error
            alone = own and match_alone(facts, own.cone, readings.gates)
            after = [alone[1]] if alone else []
        else:
            sites[reading.root if key(reading) in sites else key(reading)] = reading, site
            if reading not in found:
                claimed.update(reading.region.interior(reading.projected))
        if own and after:
            posts[own] = after[0]
        else:
            mixes.extend(after)

    for reading in sorted(readings, key=lambda r: (r not in sums.own, r.root not in mixed)):
        attempt(reading)
    collapsed = {node for match in sums.collapses.values() for node in match.compared.values()}
    for reading, weighed in _in_other_layouts(facts, readings, sums.inside | _inside(sites)):
        found[reading] = weighed
        if collapsed.isdisjoint(reading.gated):
            attempt(reading)

    matches = [site for _, site in sites.values()] + list(posts.values()) + mixes
    taken = {reading.root for reading, _ in sites.values()}
    matches += _heads(sums, posts, readings, taken)

    near = misses.one_stream(facts, sums.inside | _inside(sites))
    explained = set(sites) | claimed | {miss.projection for miss in near}
    replaced = {node for _, site in sites.values() for node in site.outputs.values()}
    blamed = {aten.origin(r.root) for r in failures if r in found and found[r].resembles_mhc}
    # Of several ways to take the same streams, the one that led furthest is the model's.
    for reading, reason in sorted(failures.items(), key=lambda item: -len(item[0].projected)):
        candidate, own = found.get(reading), sums.own.get(reading)
        static = own and not own.comb and not reading.projected
        notable = (candidate and candidate.resembles_mhc) or (reading.root in mixed and not static)
        known = reading.root in taken or key(reading) in explained
        # A cast or a view of streams that are reported already needs no report of its own.
        known |= not candidate and aten.origin(reading.root) in blamed
        if notable and not known and not misses.is_given(reading, sums, replaced):
            explained.add(key(reading))
            near.append(_why(reading, reason, candidate, sums))
    for reading, site in sites.values():
        near += misses.beside_site(reading, site, sums)
    return matches, {miss.node: str(miss.reason) for miss in near + misses.too_many_streams(facts)}


def _read_candidates(facts: Facts) -> tuple[Readings, dict[Reading, Candidate]]:
    """Execute the graph symbolically from each candidate, and return those readings."""
    readings, found, explained = Readings(facts), {}, set[Node]()
    for candidate in candidates(facts, explained):
        reading = readings.get(candidate.root, candidate.geometry, read=True)
        assert reading
        found[reading] = candidate
        for node in [*reading.gated, *(e.node for e in reading.exits if e.slot is Slot.COMB)]:
            explained |= reading.region.interior([node]) - {node}
    return readings, found


def _in_other_layouts(
    facts: Facts, readings: Readings, captured: set[Node]
) -> Iterator[tuple[Reading, Candidate]]:
    """Yield streams that are gated and not [..., M, H], each in the reading that goes furthest."""
    seen = set(captured)
    for weighing in layouts.weighings(facts, captured):
        root = layouts.rearranged_from(facts, weighing.streams)[0]
        ways = layouts.ways_to_weigh(facts, weighing, root)
        if not any(layout for _, layout in ways):
            continue
        projection = layouts.own_projection(facts, weighing.gates, root)
        if projection and projection not in seen:
            seen.add(projection)
            tried = (readings.tried(root, *way) for way in ways)
            best = max(tried, key=lambda one: (len(one.projected), not one.region.layouts))
            if best.region.layouts:
                node, _, gates = weighing
                yield best, Candidate(root, best.region.geometry, projection, node, gates, True)


def _heads(
    sums: Sums, posts: dict[Post, Match], readings: Readings, taken: set[Node]
) -> list[Match]:
    """Match the heads that compute no gates of their own. `taken` are the streams with a site."""
    heads = [
        collapse
        for root, collapse in sums.collapses.items()
        if root not in taken and readings.gates.get(collapse.node(Slot.PRE), root) is not root
    ]
    used = taken | set(sums.collapses) | {post.streams for post in sums.posts}
    used = {aten.origin(root, sums.outputs) for root in used}
    for post, match in posts.items():
        if used.isdisjoint([post.cone.anchor, match.outputs[Slot.RESIDUAL_OUT]]):
            with suppress(NoMatchError):
                heads += filter(None, [match_fixed_head(post, match)])
    return heads


def _inside(sites: dict[Node, tuple[Reading, Match]]) -> set[Node]:
    """Return every node that these sites replace."""
    regions = ((reading.region, site.compared.values()) for reading, site in sites.values())
    return {node for region, outputs in regions for node in region.interior(outputs)}


def _why(reading: Reading, reason: NoMatchError, candidate: Candidate | None, sums: Sums) -> Miss:
    """Choose the node to blame for a reading that failed, and the most specific reason."""
    if isinstance(reason, IncompleteError) and (miss := misses.obstacle(reading, candidate, sums)):
        if not isinstance(miss.reason, AxesError):
            return miss
        geometry = reading.region.geometry
        sizes = f"M = {geometry.m} of width H = {geometry.h}"
        return miss._replace(reason=f"{miss.reason}, if the streams are {sizes}")
    posts = (post.cone.anchor for post in sums.posts if post.streams is reading.root)
    node = candidate and (candidate.weigher or candidate.projection)
    return Miss(node or next(posts), reason)
