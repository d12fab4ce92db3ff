"""Train a small policy that posts ambulances to bases, through the projection layer.

Run it with `python examples/train_policy.py`; it needs `optworkers[torch]`.
"""

import torch

from optworkers.projection import Tree
from optworkers.projection.torch import Projection

DISTRICTS, BASES_EACH = 3, 4

CITY = Tree.from_dict(
    {
        "name": "city",
        "children": [
            {
                "name": f"district_{district}",
                "min": 4,
                "max": 11,
                "children": [
                    {"name": f"base_{district}_{base}", "max": 4} for base in range(BASES_EACH)
                ],
            }
            for district in range(DISTRICTS)
        ],
    }
)


def draw_shifts(count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What the policy sees (the time of day), the ambulances on duty, and the calls that come."""
    time = 2 * torch.pi * torch.rand(count, 1)
    busiest_time = torch.linspace(0, 2 * torch.pi, DISTRICTS * BASES_EACH)
    calls = 1.8 + 1.6 * torch.cos(time - busiest_time) + 0.1 * torch.randn(count, len(busiest_time))
    return torch.cat([time.sin(), time.cos()], dim=1), torch.randint(20, 25, (count,)), calls


def train(steps: int = 300) -> list[float]:
    torch.manual_seed(0)
    policy = torch.nn.Sequential(
        torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, len(CITY.leaf_names))
    )
    make_feasible = Projection(CITY, method="joint")
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        seen, on_duty, calls = draw_shifts(128)
        posted = make_feasible(policy(seen), on_duty)
        unanswered = torch.relu(calls - posted).sum(dim=1).mean()
        optimizer.zero_grad()
        unanswered.backward()
        optimizer.step()
        losses.append(unanswered.item())
    return losses


if __name__ == "__main__":
    for step, loss in list(enumerate(train()))[::30]:
        print(f"step {step:3}: {loss:.2f} unanswered calls per shift")
