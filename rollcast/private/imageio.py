"""Private names of imageio's PyAV plugin. It is slow to import, so import this file only where it is needed."""

from typing import Any

from imageio.plugins.pyav import PyAVPlugin

from rollcast.private.libraries import free_this_threads_scaler


class VideoPlugin(PyAVPlugin):
    """The PyAV plugin, with what a run that writes thousands of videos needs."""

    _container: Any
    _video_stream: Any

    def tune_encoder(self, options: dict[str, str], colorspace: int | None) -> None:
        """The plugin has no way to set these. With H.264's defaults, encoding takes twice the time, on all cores."""
        self._video_stream.codec_context.options = options
        self._video_stream.codec_context.thread_count = 1
        if colorspace is not None:
            self._video_stream.codec_context.colorspace = colorspace

    def close(self) -> None:
        """The plugin's own runs the garbage collector, which takes longer than a short video does."""
        if getattr(self, "_container", None) is None:  # it is closed, or never opened
            return
        try:
            with self._container:
                if self.request.mode.io_mode == "w" and self._video_stream is not None:
                    self._flush_writer()  # type: ignore[no-untyped-call]
        finally:
            self._container = self._video_stream = None
            free_this_threads_scaler()
            self.request.finish()
