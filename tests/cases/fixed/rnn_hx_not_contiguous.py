"""Makes a state that is stored batch-first contiguous before cuDNN gets it."""
import torch
h = torch.zeros(3, 2, 4, device="cuda").transpose(0, 1).contiguous()
print(torch.nn.GRU(4, 4, 2).cuda()(torch.ones(5, 3, 4, device="cuda"), h)[0].shape)
