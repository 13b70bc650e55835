"""The backend `hf` and the tools on it need no package but torch."""

from tests.support.processes import python_without

OTHERS = ["accelerate", "bmtrain", "model_center", "numpy", "peft", "safetensors", "transformers"]


def test_a_plan_an_adapter_and_a_checkpoint_need_no_other_framework(tmp_path):
    code = """
        import torch, backendmap as bm
        bm.init("hf", "cpu")
        def build():
            torch.manual_seed(0)
            layers = torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3)
            return torch.nn.Sequential(*layers)
        x = torch.ones(2, 4, 3)
        print(*bm.parallel.infer_plan(build(), {"input": x}).tp_plan)
        model = bm.adapters.add_lora(build(), "linear")
        optimizer = bm.optimizer(model, torch.optim.SGD, lr=0.1)
        model(x).sum().backward()
        optimizer.step()
        bm.checkpoint.save("run", model, optimizer)
        bm.checkpoint.load("run", other := bm.adapters.add_lora(build(), "linear"))
        print(torch.equal(other(x), model(x)), torch.equal(other(x), build()(x)))
    """
    assert python_without(OTHERS, tmp_path, code).splitlines() == ["0 2", "True False"]
