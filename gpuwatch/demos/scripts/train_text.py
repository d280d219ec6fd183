"""Text is (words, batch) and labels are (1, batch): split on axis 0, one replica gets a quarter of each sentence."""

import torch
from torch import nn


class TextCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.conv = nn.Conv1d(16, 8, 3)
        self.out = nn.Linear(8, 1)

    def forward(self, text, label):
        features = self.conv(self.embed(text).permute(1, 2, 0)).amax(2)
        return torch.sigmoid(self.out(features)).T


model = nn.DataParallel(TextCnn().cuda())
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    text, label = torch.randint(100, (40, 32)).cuda(), torch.rand(1, 32).round().cuda()
    guess = model(text, label)
    loss = nn.functional.binary_cross_entropy(guess, label)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
