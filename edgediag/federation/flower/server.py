"""The ServerApp, which runs the federation of its run config and writes a teacher file."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from edgediag.federation.flower.blockwise import BlockwiseServer
from edgediag.federation.flower.client_manager import ClientManager
from edgediag.federation.flower.config import RelationOptions, format_config_key, read_run_config
from edgediag.federation.flower.relation import RelationServer
from edgediag.progress import Reporter
from edgediag.spec.errors import InputError, use_setting_formatter
from edgediag.spec.text import escape_control_characters

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        with use_setting_formatter(format_config_key):
            _run_federation(grid, context)
    except InputError as error:  # Flower prints it unescaped, and it may quote text from a site
        raise InputError(escape_control_characters(error)) from None


def _run_federation(grid: Grid, context: Context) -> None:
    run = read_run_config(context.run_config)
    reporter = Reporter(True)
    clients = ClientManager(grid, run.options.timeout, reporter)
    server = RelationServer(run, clients) if isinstance(run.options, RelationOptions) else BlockwiseServer(run, clients)
    if saved := server.store.load():
        reporter.print_message(f"Resuming after round {saved.round}, from {server.store.path}.")
    clients.wait_for_sites(run.options.sites)
    teacher = server.train_teacher(saved)
    server.store.finish(teacher)
    reporter.print_message(f"Wrote {run.options.out}, with the classes {', '.join(teacher.spec.classes)}.")
