"""A fixed filter bank is a plain attribute on cuda:0, so the second replica crashes."""

import torch
from torch import nn


class FilterBank(nn.Module):
    def __init__(self):
        super().__init__()
        waves = torch.sin(torch.arange(8.0)[:, None] * torch.arange(16.0)).unsqueeze(1)
        self.basis = waves.cuda()

    def forward(self, signal):
        return nn.functional.conv1d(signal.unsqueeze(1), self.basis, stride=4) ** 2


model = nn.DataParallel(nn.Sequential(FilterBank(), nn.Conv1d(8, 1, 2)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(20):
    loss = model(torch.randn(8, 64).cuda()).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
