"""The start of a script whose `step()` keeps a simulated GPU busy for a known time."""

START = """
import functools
from torch.cuda import synchronize as drain
from support.kernels import kernel
net = mlp().cuda(); optimizer = sgd(net)
def step(seconds=0.02):
    output = net(torch.rand(8, 8, device="cuda"))
    kernel(seconds)
    learn(optimizer, output)
class Slow(torch.utils.data.Dataset):
    def __init__(self, length, seconds, spin=False):
        self.length, self.seconds, self.spin = length, seconds, spin
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        end = time.time() + self.seconds
        while self.spin and time.time() < end:
            pass
        time.sleep(max(end - time.time(), 0))  # the hot line
        return index
"""
