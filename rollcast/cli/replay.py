import click

from rollcast.cli.options import output_to_stderr


@click.command()
@click.argument("run")
@click.argument("episode", type=int)
@click.option("--out", metavar="FILE", help="The video.  [default: RUN/videos/episode-N.mp4]")
@click.option("--env", metavar="ENV", help="The environment, if the run folder cannot name it or it has moved.")
def replay(run: str, episode: int, out: str | None, env: str | None) -> None:
    """Render any EPISODE of the run folder RUN, and print the video's path."""
    from rollcast.workflows.stored import open_run

    with output_to_stderr():
        path = open_run(run, env).replay(episode, out)
    click.echo(path)
