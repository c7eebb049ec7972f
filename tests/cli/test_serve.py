import signal
import socket

import pytest

from foredraft.cli.main import main, make_parser
from tests.server.harness import NO_END, PATIENCE, command


def test_sigterm_lets_a_stream_finish(tiny_folder, tmp_path):
    with command(tiny_folder, tmp_path / "log", "--max-batch", "1") as server:
        stream = server.openai.chat.completions.create(
            model=tiny_folder,
            messages=[{"role": "user", "content": "a"}],
            max_tokens=300,
            n=3,
            logit_bias=NO_END,
            stream=True,
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 3
        assert server.process.wait(PATIENCE) == 0
        assert server.log.read_text().splitlines() == [f"Serving {tiny_folder} at {server.url}"]


def test_it_listens_on_loopback_and_keeps_requests_private_by_default():
    args = make_parser().parse_args(["serve", "--max-body", "2KiB", "--max-cache", "3g"])
    assert (args.host, args.learn_across_requests) == ("127.0.0.1", False)
    assert (args.max_body, args.max_cache) == (2048, 3 << 30)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", ""], "the API key is empty"),
        (["--port", "70000"], "cannot listen"),
        (["--max-body", "0"], "max_body must be"),
        (["--workers", "2"], "add --ray"),
        (["--port", "0", "--max-cache", "1K"], "holds no sequence"),
        (["--port", "0", "--draft", "nonsense"], "nonsense"),
    ],
)
def test_a_mistake_is_one_line(tiny_folder, capsys, flags, message):
    assert main(["serve", "--model", tiny_folder, "--threads", "1", *flags]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_port_in_use_is_told_before_the_model_loads(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 2
    assert "choose another --host or --port" in capsys.readouterr().err
