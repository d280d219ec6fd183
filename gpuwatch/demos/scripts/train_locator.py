"""A model keeps a DataParallel of its layers as an attribute, but forward calls the layers directly."""

import torch
from torch import nn


class Locator(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(3, 4, (1, 3, 3))
        self.head = nn.Linear(self.conv(torch.rand(1, 3, 2, 8, 8)).numel(), 1)
        self.network = nn.DataParallel(nn.Sequential(self.conv, nn.Flatten(), self.head))

    def forward(self, clips):
        return self.head(self.conv(clips).flatten(1))


model = Locator()
model.cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    loss = model(torch.rand(8, 3, 2, 8, 8).cuda()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
