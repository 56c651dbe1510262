"""What self-play learns with default options, over training seeds.

    python benchmarks/games.py [nim] [tictactoe] [connect-four] [--seeds 0 1 2]

The final agent plays greedily. A miss of a target makes the exit status 1.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from pettingzoo.classic import connect_four_v3, tictactoe_v3

import samedevice as sd

sys.path.insert(0, str(Path(__file__).parent.parent))
from examples.envs.nim import NimEnv, winning_moves_found

ROWS, COLUMNS = 6, 7
# A board is two sets of bits, with a spare one above each column.
DIRECTIONS = (1, ROWS, ROWS + 1, ROWS + 2)


def trained(env, steps, seed):
    return sd.PPO(env, self_play=True, seed=seed, device="cpu", progress=False).learn(steps).agent


def nim(seeds):
    found = [int(winning_moves_found(trained(NimEnv, 40_000, seed))) for seed in seeds]
    print(f"Nim, 40k steps: winning moves found, of 16: {found}")
    return median(found) == 16


def tictactoe(seeds):
    worst = 0
    for seed in seeds:
        agent = trained(tictactoe_v3.env, 300_000, seed)
        for team in ("player_1", "player_2"):
            shares = sd.evaluate(
                agent, opponent="random", team=team, episodes=1000, seed=10_000
            ).info
            print(f"Tic-tac-toe, 300k steps, seed {seed}, as {team} against random play: {shares}")
            worst = max(worst, shares["loss"])
    return worst <= 0.03


def has_four(stones):
    return any((pairs := stones & stones >> step) & pairs >> 2 * step for step in DIRECTIONS)


def scores(own, other, depth):
    """For each open column: 1 if it forces a win within `depth` moves, -1 if it loses, else 0."""
    found = {}
    for column in range(COLUMNS):
        bottom = 1 << column * (ROWS + 1)
        if not (own | other) & bottom << ROWS - 1:
            after = own | ((own | other) + bottom) & bottom * (2**ROWS - 1)
            replies = {} if depth == 1 or has_four(after) else scores(other, after, depth - 1)
            found[column] = 1 if has_four(after) else -max(replies.values(), default=0)
    return found


def search(depth, rng, observation, info):
    """Minimax that sees only wins and losses, and draws among equal moves."""
    own, other = (
        sum(
            1 << int(column) * (ROWS + 1) + ROWS - 1 - int(row)
            for row, column in np.argwhere(plane)
        )
        for plane in np.moveaxis(observation["observation"], 2, 0)
    )
    found = scores(own, other, depth)
    return rng.choice([column for column, score in found.items() if score == max(found.values())])


def connect_four(seeds):
    for seed in seeds:
        agent, rng = trained(connect_four_v3.env, 300_000, seed), np.random.default_rng(0)
        searches = {f"depth {depth}": partial(search, depth, rng) for depth in (1, 2, 4)}
        for name, opponent in {"random play": "random", **searches}.items():
            shares = sd.evaluate(agent, opponent=opponent, episodes=200, seed=10_000).info
            print(f"Connect Four, 300k steps, seed {seed}, against {name}: {shares}", flush=True)
    return True


GAMES = {"nim": nim, "tictactoe": tictactoe, "connect-four": connect_four}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("games", nargs="*", metavar="GAME", help=", ".join(GAMES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    sys.exit(sum(not GAMES[name](args.seeds) for name in args.games or GAMES) > 0)
