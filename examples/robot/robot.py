"""One robot at a fixed rate, with a deadline, a fallback action and an operator.

    liveloop up examples/robot/liveloop.toml
    python examples/robot/robot.py

Gymnasium's pendulum stands in for the hardware. Stop the server and start it again: the loop keeps its rate.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from liveloop import Client
from liveloop.realtime import Controller


def brake(observation: Any) -> Any:
    """The fallback: safe, and computed on board. It also runs when a sensor gives NaN."""
    return np.clip(-0.5 * np.nan_to_num(observation[2:]), -2, 2)


def joystick(observation: Any) -> Any:
    """What the operator does, or None. This one steps in when the arm spins."""
    return -2 * np.sign(observation[2:]) if abs(observation[2]) > 7 else None


def run(client: Client, hz: float, episodes: int) -> Iterator[tuple[float, Counter[str]]]:
    """Yields each episode's return, and who was in control for how many ticks."""
    robot = gymnasium.make("Pendulum-v1")
    with Controller(client, "arm", deadline=0.8 / hz, user="arm-1") as controller:
        for number in range(episodes):
            observation, _ = robot.reset(seed=number)
            reward = total = 0.0
            drivers = Counter[str]()
            terminated = truncated = False
            while not (terminated or truncated):
                next_tick = time.monotonic() + 1 / hz
                command = controller.act(observation, reward=reward, fallback=brake(observation))
                action = joystick(observation)
                if action is None:
                    action = command.action
                    drivers["fallback" if command.error else "policy"] += 1
                else:
                    controller.override(action)
                    drivers["operator"] += 1
                observation, earned, terminated, truncated, _ = robot.step(action)
                reward = float(earned)
                total += reward
                time.sleep(max(0.0, next_tick - time.monotonic()))
            controller.end(observation, reward=reward, terminated=terminated)
            yield total, drivers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="One robot at a fixed rate.")
    parser.add_argument("--hz", type=float, default=20)
    parser.add_argument("--episodes", type=int, default=50)
    options = parser.parse_args()
    with Client() as client:  # LIVELOOP_URL, or this machine
        for total, drivers in run(client, options.hz, options.episodes):
            print(f"return {total:6.0f}  ticks {dict(drivers)}", flush=True)
