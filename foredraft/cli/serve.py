"""Serve a model over OpenAI's and Anthropic's protocols.

Sizes are bytes, or end in K, M or G (powers of 1024). SIGTERM lets running requests finish.
"""

from __future__ import annotations

import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from importlib.util import find_spec

from foredraft.cli import options
from foredraft.cli.chat import add_chat_options, chat_template
from foredraft.cli.options import count
from foredraft.cli.terminal import note
from foredraft.engine.errors import InputError
from foredraft.server.settings import Settings

_LIBRARIES = ("fastapi", "uvicorn", "prometheus_client")


def size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,18})(?:([KMG])(?:I?B)?)?", text.upper())):
        raise ArgumentTypeError(f"must be a size such as 65536, 512M or 4G, not {text!r}")
    return int(match[1]) << 10 * " KMG".index(match[2] or " ")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_draft_options(parser)
    add_chat_options(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=count(0), default=8000, help="0 picks a free one (default: %(default)s)")
    add("--name", help="what clients call the model (default: --model)")
    add("--api-key", metavar="KEY", help="require this key (default: FOREDRAFT_API_KEY, which `ps` doesn't show)")
    add("--cors", metavar="ORIGIN", action="append", help="let web pages of this origin call it; may be repeated")
    add(
        "--learn-across-requests",
        action="store_true",
        help="let drafters use one request's text for another; timing can then leak it",
    )
    add = parser.add_argument_group("limits").add_argument
    add("--max-batch", metavar="N", type=count(1), help=f"sequences decoded together (default: {Settings.max_batch})")
    add("--max-queue", metavar="N", type=count(0), help=f"more that may wait (default: {Settings.max_queue})")
    add("--max-body", metavar="SIZE", type=size, help=f"of a request's body (default: {Settings.max_body >> 20}M)")
    add("--max-cache", metavar="SIZE", type=size, help=f"of running sequences (default: {Settings.max_cache >> 30}G)")
    add("--prefix-cache", metavar="SIZE", type=size, help="of past sequences, 0 for none (default: 512M or more)")
    add(
        "--client-timeout",
        metavar="SECONDS",
        type=count(1),
        help=f"for a body to arrive, or a stalled answer to be read (default: {Settings.client_timeout})",
    )
    add(
        "--drain-timeout",
        metavar="SECONDS",
        type=count(0),
        help=f"for requests to finish after SIGTERM (default: {Settings.drain_timeout})",
    )
    options.add_record_options(parser)
    options.add_ray_option(parser)
    parser.add_argument("--ray-app", metavar="NAME", help="deploy under this name and at /NAME/v1, beside other models")


def run(args: Namespace) -> None:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise InputError(f"the server needs more packages; run: pip install {' '.join(missing)}")
    options.check_ray_options(args)
    options.check_record_options(args)
    if args.record and not args.learn_across_requests:
        raise InputError("a server's requests are private, so --record would keep none; add --learn-across-requests")
    if args.ray_app is not None and not args.ray:
        raise InputError("--ray-app names an application on a Ray cluster; add --ray")
    given = {field.name: value for field in fields(Settings) if (value := getattr(args, field.name)) is not None}
    settings = Settings(**{"api_key": os.environ.get("FOREDRAFT_API_KEY"), **given})
    loading = options.load_options(args) | ({} if args.prefix_cache is None else {"prefix_cache": args.prefix_cache})
    loading["chat_template"] = chat_template(args)

    def announce(url: str) -> None:
        if settings.api_key is None and not re.match(r"http://(127\.|localhost:|\[::1\])", url):
            note("foredraft: there is no API key, so anyone who can reach this address can use the model")
        if args.record:
            note(
                f"foredraft: prompts and answers are kept in {args.record}, except those of requests with a cache_salt"
            )
        note(f"Serving {settings.name or args.model} at {url}")

    if args.ray:
        from foredraft.server.replicas import serve_replicas

        placement = {"name": args.ray_app, **options.ray_options(args)}
        serve_replicas(args.ray, loading, settings, args.host, args.port, announce, **placement)
    else:
        from foredraft.api.engine import load
        from foredraft.server.process import serve

        loading["progress"] = sys.stderr.isatty()
        serve(lambda: options.recording(load(**loading), args), settings, args.host, args.port, announce)
