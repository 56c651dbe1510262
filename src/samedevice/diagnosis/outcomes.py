"""Rules about what a run has earned, and about where its time went."""

from collections.abc import Iterator

from samedevice.diagnosis.evidence import CERTAIN, Diagnosis, Evidence, exceeds, since
from samedevice.diagnosis.log import ENV_SHARE, Tally

# Before a warning: the steps of a run that has ended, and of one that goes on.
ENOUGH_STEPS, MANY_STEPS = 10_000, 200_000
# The same for the steps of one episode. Atari's games last up to 27,000.
LONG_EPISODE, ENDLESS_EPISODE = 2_000, 30_000
IDLE_SHARE = 0.7


def is_settled(run: Evidence) -> bool:
    return run.is_over and run.steps >= ENOUGH_STEPS


def no_reward(run: Evidence) -> Iterator[Diagnosis]:
    if not run.is_unrewarded:
        return
    has_tried = run.steps >= MANY_STEPS and run.steps_per_env >= LONG_EPISODE
    yield Diagnosis(
        "no-reward",
        f"every reward in {run.steps:,} steps was 0, so there is nothing to learn from.",
        "Check that step() returns the reward. If it is only rare, add curiosity='rnd', her=True "
        "for goals, demos, a curriculum, or a reward for coming closer.",
        is_settled(run) or (has_tried and not run.options.get("curiosity")),
    )


def no_episode_ends(run: Evidence) -> Iterator[Diagnosis]:
    last = run.returns[-1].steps if run.returns else 0
    length = (run.steps - last) // run.n_envs
    has_stalled = length >= LONG_EPISODE and last < run.steps / 2
    if run.log.is_whole and not run.is_offline and (has_stalled or not last):
        since_when = f" since step {last:,}," * bool(last)
        yield Diagnosis(
            "no-episode-ends",
            f"no episode has ended{since_when} in {length:,} steps of each environment. So no "
            "return is logged, and the agent never starts afresh.",
            "Check that step() returns terminated or truncated. Otherwise set a time limit, as "
            "with wrappers=[{'TimeLimit': {'max_episode_steps': 1000}}], or train for longer than "
            "an episode lasts.",
            length >= (LONG_EPISODE if run.is_over else ENDLESS_EPISODE),
        )


def no_better_than_random(run: Evidence) -> Iterator[Diagnosis]:
    if not run.is_like_random:
        return
    first, last = run.untrained, run.last
    message = (
        f"the last {last.size:,} episodes average {last.mean:.4g}, and the run's first "
        f"{first.size:,}, which stand for random play, {first.mean:.4g}."
    )
    remedy = (
        "Mend any cause that is listed before this. Otherwise check that actions reach the "
        "environment and that the observation shows what the reward depends on, go back to the "
        "default options, or train for longer."
    )
    if not since(run.returns, 0).variance:
        message = f"every episode returned {last.mean:.4g}, so none has shown a better way to act."
        remedy = (
            "The goal may never have been reached. Add curiosity='rnd', her=True for goals, demos, "
            "a curriculum, or a reward for coming closer."
        )
    yield Diagnosis("no-better-than-random", message, remedy, is_settled(run))


def return_collapsed(run: Evidence) -> Iterator[Diagnosis]:
    if run.collapse:
        peak, fell_by = run.collapse
        yield Diagnosis(
            "return-collapsed",
            f"the return was {peak.tally.mean:.4g} at step {peak.steps:,}, fell by step "
            f"{fell_by:,}, and is now {run.last.mean:.4g}.",
            "The run's `best` folder keeps the agent that evaluated best. Train again with a lower "
            "or a falling learning_rate, such as 'lin_3e-4', or end in time with stop_at_return.",
            is_settled(run),
        )


def evaluation_below_training(run: Evidence) -> Iterator[Diagnosis]:
    evaluations = run.series.get("eval_return", [])
    if not (evaluations and run.has_one_task and run.last.size) or run.fails:
        return
    training, episodes = run.last, run.options.get("eval_episodes", 1)
    # One may come at a bad moment, so the one before has to be as low.
    latest = Tally(episodes, max(each.tally.mean for each in evaluations[-2:]), training.variance)
    if latest.mean < run.halfway_to(training) and exceeds(training, latest, CERTAIN):
        yield Diagnosis(
            "evaluation-below-training",
            f"the last evaluation gave {evaluations[-1].tally.mean:.4g}, while training episodes "
            f"average {training.mean:.4g}.",
            "Evaluations are greedy. If `samedevice eval --stochastic` does well, the policy needs "
            "its noise, as when states look alike: add memory='lstm' or frame_stack. Otherwise "
            "compare the evaluation's environment and wrappers with the training's.",
            is_settled(run),
        )


def gpu_idle(run: Evidence) -> Iterator[Diagnosis]:
    share = since(run.series.get(ENV_SHARE, []), run.steps / 2)
    if share.mean > IDLE_SHARE:
        yield Diagnosis(
            "gpu-idle",
            f"{share.mean:.0%} of the time goes into the environment's steps, while the GPU waits. "
            f"Acting and learning take {1 - share.mean:.0%}.",
            "Step more copies side by side with workers and n_envs, or write the environment in "
            "tensors. Until then, device='cpu' may be as fast.",
        )


RULES = (
    return_collapsed,
    no_better_than_random,
    evaluation_below_training,
    gpu_idle,
)
