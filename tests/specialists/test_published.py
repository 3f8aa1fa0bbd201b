import hashlib
import math
import shutil
from fractions import Fraction

import pytest
import safetensors.torch
import torch

from thirdeye.common.errors import ConfigurationError, PluginError, ThirdEyeError
from thirdeye.common.geometry.tensors import compute_rays
from thirdeye.specialists.core.base import Images
from thirdeye.specialists.core.cues import NORMALS
from thirdeye.specialists.core.variance import VarianceHead, compute_mirror_log_variance
from thirdeye.specialists.published.base import FITTED_HEAD
from thirdeye.specialists.published.hed import Hed
from thirdeye.specialists.published.horizonnet import HorizonNet
from thirdeye.specialists.published.sdps import Sdps

pytestmark = pytest.mark.usefixtures("hub_files")


@pytest.fixture(scope="module")
def hed_path(tmp_path_factory, hed_states):
    """Return published weights saved as safetensors, which must not be mistaken for a fitted file."""
    path = tmp_path_factory.mktemp("hed") / "hed.safetensors"
    safetensors.torch.save_file(hed_states["niklaus"], path)
    return path


@pytest.fixture(scope="module")
def sdps(sdps_directory, load_on_cpu):
    return load_on_cpu(Sdps(sdps_directory))


@pytest.mark.parametrize(
    ("specialist_type", "repo_owner"), [(Hed, "lllyasviel"), (Sdps, "Guanying"), (HorizonNet, "sunset1995")]
)
@pytest.mark.parametrize("filename", [None, "missing.safetensors"])
def test_missing_weights_error_names_source(specialist_type, repo_owner, filename, tmp_path, load_on_cpu):
    specialist = specialist_type(filename and tmp_path / filename)
    assert specialist.fitted_on() == []
    pattern = f"{repo_owner}.*weights=.*{specialist.cue.name}.*preset='classical'"
    for operation in specialist_type.identity, load_on_cpu:
        with pytest.raises(ConfigurationError if filename else ThirdEyeError, match=pattern):
            operation(specialist)


def test_identity_is_checkpoint_hash(hub_files, hed_path):
    hub_files["lllyasviel/Annotators", "ControlNetHED.pth"] = hed_path
    assert Hed(None).identity() == {"weights": hashlib.sha256(hed_path.read_bytes()).hexdigest()}


def test_identity_depends_only_on_checkpoint_contents(hub_files, sdps_directory, tmp_path):
    hub_files.update({("Guanying/SDPS-Net", path.name): path for path in sdps_directory.iterdir()})
    directory = shutil.copytree(sdps_directory, tmp_path / "copy")
    (directory / "notes.txt").write_text("unrelated")
    assert Sdps(directory).identity() == Sdps(None).identity()
    (directory / "NENet_CVPR2019.pth.tar").write_bytes(b"modified")
    assert Sdps(directory).identity() != Sdps(None).identity()


def test_rejects_pickled_objects(tmp_path, load_on_cpu):
    torch.save({"norm": Fraction(1, 2)}, tmp_path / "hed.pth")
    with pytest.raises(ThirdEyeError, match=r"hed.pth.*UnpicklingError"):
        load_on_cpu(Hed(tmp_path / "hed.pth"))


@pytest.mark.parametrize(("specialist_type", "weights_fixture"), [(Hed, "hed_path"), (Sdps, "sdps_directory")])
def test_fitted_file_restores_network_and_head(
    specialist_type, weights_fixture, request, load_on_cpu, make_noise_images, tmp_path
):
    original = load_on_cpu(specialist_type(request.getfixturevalue(weights_fixture)))
    assert original.variance.startswith("disagreement")
    assert original.fitted_on() == []
    images = make_noise_images()
    value, penultimate = original.predict(images)
    head = VarianceHead(penultimate.shape[1])
    head(penultimate)  # updates the batch norm statistics, which the file must preserve
    path = tmp_path / "new" / "fitted.safetensors"
    original.save_fitted(head.eval(), ["nyu", "kitti"], path)

    fitted = specialist_type(path)
    assert fitted.identity() != original.identity()
    assert (fitted.variance, fitted.fitted_on()) == (FITTED_HEAD, ["nyu", "kitti"])
    torch.testing.assert_close(tuple(load_on_cpu(fitted)(images)), (value, head(penultimate)))


def test_loaded_fitted_file_can_be_overwritten(sdps, load_on_cpu, tmp_path):
    path = tmp_path / "fitted.safetensors"
    sdps.save_fitted(VarianceHead(64), ["nyu"], path)
    load_on_cpu(Sdps(path)).save_fitted(VarianceHead(64), ["rooms"], path)
    assert Sdps(path).fitted_on() == ["rooms"]


def test_rejects_fitted_file_of_other_specialist(sdps, tmp_path):
    sdps.save_fitted(VarianceHead(64), [], tmp_path / "fitted.safetensors")
    with pytest.raises(PluginError, match=r"fitted.safetensors.*HorizonNet"):
        HorizonNet(tmp_path / "fitted.safetensors").identity()


def test_save_fitted_rejects_wrong_suffix(sdps, tmp_path):
    with pytest.raises(ConfigurationError, match=r"\.safetensors.*fitted\.pt"):
        sdps.save_fitted(VarianceHead(64), [], tmp_path / "fitted.pt")


def test_save_fitted_reports_unwritable_path(sdps, tmp_path):
    (tmp_path / "regular_file").touch()
    with pytest.raises(ThirdEyeError, match="regular_file"):
        sdps.save_fitted(VarianceHead(64), [], tmp_path / "regular_file" / "fitted.safetensors")


def test_mirror_equivariant_estimate_has_minimum_variance():
    def estimate_normals(images):
        return -torch.nn.functional.normalize(compute_rays(images.intrinsics, images.size, (4, 5)), dim=1)

    images = Images(torch.zeros(1, 3, 16, 20), torch.tensor([[20.0, 20, 3, 8]]))  # off-center principal point
    log_variance = compute_mirror_log_variance(NORMALS, images, estimate_normals(images), estimate_normals)
    torch.testing.assert_close(log_variance, torch.full((1, 1, 4, 5), math.log(0.02**2)))
