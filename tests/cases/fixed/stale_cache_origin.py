"""A tensor cached from a parameter is moved where it is used."""
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(2))
        self.cache = {}
    def merge(self): self.cache["a"] = self.w.detach() * 2
    def unmerge(self):
        factor = self.cache.pop("a")
        return self.w - factor.to(self.w.device)
net = Net()
net.merge()
net.cuda()
net.unmerge()
