"""An ordinary training script that never imports the guard. The README and the tutorial run it.

It has two faults: one sample holds a NaN, and the learning-rate schedule has a typo.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(20_200, 16)
labels = (features @ torch.randn(16, 10) + torch.randn(20_200, 10)).argmax(1)
features[3210, 5] = float("nan")
loader = DataLoader(TensorDataset(features[:-1000], labels[:-1000]), batch_size=32)

model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
# The typo: the factor was meant to be 1 / 100.
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[300], gamma=100)

for step, (inputs, targets) in enumerate(loader):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    scheduler.step()
    if step % 50 == 49:
        torch.save(model.state_dict(), "last.pt")

with torch.no_grad():
    print(f"validation loss: {F.cross_entropy(model(features[-1000:]), labels[-1000:]):.2f}")
