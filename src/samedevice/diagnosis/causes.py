"""Rules about one policy's inputs, actions and updates."""

import math
from collections.abc import Iterator
from statistics import median

from samedevice.data.saturation import MOSTLY, input_names
from samedevice.diagnosis.evidence import Diagnosis, Evidence, since
from samedevice.diagnosis.log import Point
from samedevice.diagnosis.outcomes import ENOUGH_STEPS, is_settled
from samedevice.nn.spec import PolicySpec

Series = dict[str, list[Point]]

# Entropy has collapsed below this share of uniform choices', plus so much for each control: that of
# a Gaussian whose deviation is 0.05, or three times what a learned temperature aims at.
CHOICE_ENTROPY, CONTROL_ENTROPY = 0.05, {"stochastic": -1.6, "squashed": -3.0}
# A KL divergence that spoils any policy, one that may, and one too small to change anything.
RUINOUS_KL, LARGE_KL, TINY_KL = 2.0, 0.1, 1e-5
# How far a critic's error has to outgrow the rewards and, unless the run fails, its earlier size.
DIVERGED = 30
LEAST_EXPLAINED, FEWEST_UPDATES = 0.1, 10
MANY_CLIPPED = 0.25
FOR_CONSTANT = (
    "Check that step() builds the observation from the new state, and that no wrapper or dtype "
    "rounds it away."
)


def constant_observation(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    if since(own.get("constant_inputs", []), 0).mean == 1 and not (run.is_bandit or spec.memory):
        message = "the whole observation never changed."
        yield Diagnosis("observation-constant", message, FOR_CONSTANT, run.steps >= ENOUGH_STEPS)


def constant_entries(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    each = zip(own.get("constant_inputs", []), own.get("first_constant_input", []), strict=False)
    share, first = min(each, key=lambda pair: pair[0].tally.mean, default=(None, None))
    if share and first and 0 < share.tally.mean < 1 and run.is_like_random:
        remedy = f"{FOR_CONSTANT} An entry that the task does not need does no harm."
        yield Diagnosis(
            "observation-constant", f"{_inputs(spec, share, first)} never changed.", remedy
        )


def clipped_observation(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    each = zip(own.get("clipped_inputs", []), own.get("first_clipped_input", []), strict=False)
    if not (latest := sorted([*each][-2:], key=lambda pair: pair[0].tally.mean)):
        return
    (least, _), (most, first) = latest[0], latest[-1]
    if least.tally.mean >= MANY_CLIPPED or (most.tally.mean and run.fails):
        yield Diagnosis(
            "observation-clipped",
            f"{_inputs(spec, most, first)} lay at a bound of the "
            f"space, or beyond clip_obs={spec.clip_obs}, in over {MOSTLY:.0%} of the steps.",
            "Scale the observation down before the environment clips it, or raise clip_obs.",
            is_settled(run),
        )


def _inputs(spec: PolicySpec, share: Point, first: Point) -> str:
    names = input_names(spec)
    count, name = round(share.tally.mean * len(names)), names[int(first.tally.highest)]
    if count == len(names):
        return "the whole observation"
    return name if count <= 1 else f"{count} of {len(names)} inputs, among them {name},"


def no_updates(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    if run.log.is_whole and run.steps <= run.options.get("learning_starts", -1):
        yield Diagnosis(
            "no-updates",
            f"learning begins after step {run.options['learning_starts']:,}, and the run is at "
            f"step {run.steps:,}.",
            "Lower learning_starts, or train for longer.",
            is_settled(run),
        )
    kl = since(own.get("approx_kl", []), 0)
    if kl.mean < TINY_KL and kl.size >= FEWEST_UPDATES and (run.fails or run.began_at_random):
        yield Diagnosis(
            "updates-too-small",
            f"an update moves the policy by a KL divergence of {kl.mean:.1g}, where 0.01 is usual.",
            "Raise learning_rate, and check clip_range, max_grad_norm and any frozen layers.",
            is_settled(run),
        )


def kl_spike(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    kls = own.get("approx_kl", [])
    if run.collapse:  # only what led to it
        peak, fell_by = run.collapse
        kls = [each for each in kls if peak.steps <= each.steps <= fell_by]
    if not kls:
        return
    steps, worst = max(kls, key=lambda each: each.tally.highest)
    has_harmed = worst.highest > RUINOUS_KL and run.lost_peak
    if (
        (worst.highest > LARGE_KL and run.fails)
        or has_harmed
        or since(kls, 0).mean > RUINOUS_KL / 2
    ):
        yield Diagnosis(
            "kl-spike",
            f"an update before step {steps:,} moved the policy by a KL divergence of "
            f"{worst.highest:.3g}, where 0.01 is usual.",
            "Set target_kl=0.02, or lower learning_rate, n_epochs or clip_range.",
            run.fails and is_settled(run),
        )


def entropy_collapsed(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    entropies, actions = own.get("entropy"), spec.actions
    if not (entropies and run.fails and spec.head in CONTROL_ENTROPY):
        return
    least = CHOICE_ENTROPY * sum(map(math.log, actions.branches))
    least += CONTROL_ENTROPY[spec.head] * actions.real_width
    if entropies[-1].tally.mean < least:
        held = max((steps for steps, each in entropies if each.mean >= least), default=0)
        fell_by = next(steps for steps, _ in entropies if steps > held)
        yield Diagnosis(
            "entropy-collapsed",
            f"the policy stopped exploring by step {fell_by:,}, without being good. Its entropy is "
            f"{entropies[-1].tally.mean:.2g}.",
            "Lower learning_rate, or raise ent_coef. Large rewards need norm_reward=True.",
            is_settled(run) or run.steps - fell_by >= ENOUGH_STEPS,
        )


def critic_diverged(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    if not (losses := own.get("value_loss")):
        return
    is_linear = run.options.get("td_loss") == "huber" or "n_quantiles" in run.options
    errors = [abs(each.tally.mean) ** (1 if is_linear else 0.5) for each in losses]
    largest = since(own.get("largest_reward", []), 0).highest
    unit = 1 if run.options.get("norm_reward") else largest if largest > 0 else math.inf
    limit = max(DIVERGED * unit, (2 if run.fails else DIVERGED) * min(errors))
    if errors[-1] > limit:
        first = next(each for each, error in zip(losses, errors, strict=True) if error > limit)
        yield Diagnosis(
            "critic-diverged",
            f"value_loss grew from {min(each.tally.mean for each in losses):.3g} to "
            f"{losses[-1].tally.mean:.3g}, and was beyond what the rewards explain by step "
            f"{first.steps:,}.",
            "Lower learning_rate or gamma, slow the target networks, or set layer_norm=True.",
            is_settled(run) or errors[-1] > DIVERGED * limit,
        )


def critic_explains_nothing(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    shares = own.get("explained_variance", [])
    # A critic has nothing to explain once every episode goes alike, or where each is one step.
    if since(shares, 0).size < FEWEST_UPDATES or run.is_bandit:
        return
    # Where returns vary only by chance, it has still learned their level if its loss has fallen.
    losses = [each.tally.mean for each in own.get("value_loss", [])] or [0.0]
    has_learned = losses[-1] < max(losses) / 10 and not run.fails
    usual = median(each.tally.mean for each in shares)
    if usual < LEAST_EXPLAINED and not has_learned:
        yield Diagnosis(
            "critic-explains-nothing",
            f"explained_variance is usually {usual:.2g}, where 1 is a perfect critic's.",
            "Keep norm_obs, norm_reward and vf_coef at their defaults. If the reward depends on "
            "what the observation lacks, add that, or memory='lstm'.",
            run.fails and is_settled(run),
        )


def actions_at_bounds(run: Evidence, spec: PolicySpec, own: Series) -> Iterator[Diagnosis]:
    shares = own.get("actions_at_bounds")
    if shares and run.fails and (share := shares[-1].tally.mean) > MOSTLY:
        yield Diagnosis(
            "actions-at-bounds",
            f"{share:.0%} of the latest controls are at a bound of the action space.",
            "Lower learning_rate, keep norm_obs on, and check log_std_init or noise_std. The "
            "action space's bounds should be those that the task needs.",
            is_settled(run),
        )


AGAINST_EXPLORING = entropy_collapsed, actions_at_bounds
RULES = (
    constant_observation,
    clipped_observation,
    no_updates,
    critic_diverged,
    entropy_collapsed,
    kl_spike,
    actions_at_bounds,
    critic_explains_nothing,
    constant_entries,  # last, since sound environments have some too
)
