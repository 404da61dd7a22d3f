import torch

from contournode.crf import lattice
from contournode.crf.lattice import PermutohedralLattice


def cloud(points=3000, widths=4.0):
    random = torch.Generator().manual_seed(0)
    features = (torch.rand(4, points, generator=random) - 0.5) * widths
    return features, torch.cat([torch.ones(1, points), (features > 0).float()]).T


def test_weighted_means_match_the_gaussian_along_every_axis():
    features, values = cloud()
    exact = torch.exp(-0.5 * torch.cdist(features.T, features.T) ** 2) @ values
    filtered = PermutohedralLattice(features).filter(values)
    assert (filtered / filtered[:, :1] - exact / exact[:, :1]).abs().mean(dim=0).max() < 0.02


def test_distant_points_do_not_mix_when_keys_need_64_bits():
    features, values = cloud(points=500)
    together = PermutohedralLattice(torch.cat([features, features + 900], dim=1)).filter(
        torch.cat([values, 100 * values])
    )
    torch.testing.assert_close(together[:500], PermutohedralLattice(features).filter(values))


def test_keeping_the_first_points_gives_the_lattice_of_those_points():
    features, values = cloud(widths=9.0)
    shrunk = PermutohedralLattice(features)
    shrunk.keep_first(1000)
    torch.testing.assert_close(
        shrunk.filter(values[:1000]), PermutohedralLattice(features[:, :1000]).filter(values[:1000])
    )


def test_filtering_one_channel_at_a_time_gives_the_same(monkeypatch):
    features, values = cloud()
    at_once = PermutohedralLattice(features).filter(values)
    monkeypatch.setattr(lattice, "_MOST_VALUES", 1)
    torch.testing.assert_close(PermutohedralLattice(features).filter(values), at_once)
