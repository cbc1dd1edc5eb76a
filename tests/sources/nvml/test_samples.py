from types import SimpleNamespace
from unittest.mock import Mock

from gpumond.model.readings import PEAK_POWER
from gpumond.sources.nvml import samples


def power(watts):
    value = SimpleNamespace(uiVal=1000 * watts)
    return None, [SimpleNamespace(timeStamp=20_000 * n, sampleValue=value) for n in range(50)]


def test_a_gpu_that_falls_idle_forgets_its_waveform_once(monkeypatch):
    clock, nvml, made = Mock(return_value=0), Mock(), Mock(wraps=samples.Waveform)
    monkeypatch.setattr(samples, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(samples, "Waveform", made)
    nvml.call.side_effect = [power(600), power(200)]
    reader = samples.Samples(nvml, None)
    assert reader.read(1)[PEAK_POWER] == 600

    made.reset_mock()
    clock.return_value = 100
    assert [reader.read(0) for _ in range(5)] == [{}] * 5
    assert made.call_count == 1
    assert reader.read(1)[PEAK_POWER] == 200
