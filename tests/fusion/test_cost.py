import torch

from thirdeye.fusion.evaluation.cost import measure_cost
from thirdeye.fusion.runs.run import Run

CPU = torch.device("cpu")


def test_cost_of_linear_layer_matches_manual_calculation():
    layer, inputs = torch.nn.Linear(10, 20, bias=False), torch.ones(3, 10)
    cost = measure_cost(lambda: layer(inputs).relu(), CPU)
    assert cost.parameters == 200
    assert cost.flops == 2 * 3 * 200
    assert cost.peak_bytes == 4 * (200 + 2 * 60)  # the weight and two (3, 20) outputs, in float32


def test_component_costs_are_consistent(cli, trained_run):
    costs = cli.json("eval --cost --out out --run", trained_run)["cost"]
    network_cost, parameters = costs["fusion network"], Run(trained_run).load_network(CPU).parameters()
    assert network_cost["parameters"] == sum(parameter.numel() for parameter in parameters)
    assert costs["whole"]["flops"] == costs["specialists"]["flops"] + network_cost["flops"]
    for key in "parameters", "flops", "peak_bytes":
        assert 0 < costs["its memory bank"][key] < network_cost[key]
