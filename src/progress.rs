//! Shows on a terminal how far a long transfer has come. Nothing is shown if standard error is no terminal.

use std::{
    io::{IsTerminal, stdout},
    path::Path,
};

use indicatif::{ProgressBar, ProgressStyle};

/// Returns a meter for writing to `file`, or to standard output. It is hidden if it would run into that output.
pub fn writing(doing: &'static str, file: Option<&Path>) -> ProgressBar {
    if file.is_none() && stdout().is_terminal() { ProgressBar::hidden() } else { meter(doing, None) }
}

/// Returns a meter for reading `file`, with the share that is done if its size is known.
pub fn reading(doing: &'static str, file: &Path) -> ProgressBar {
    meter(doing, file.metadata().ok().filter(|found| found.is_file()).map(|found| found.len()))
}

fn meter(doing: &'static str, total: Option<u64>) -> ProgressBar {
    let (meter, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {bar:30} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{msg} {bytes}, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    meter.with_style(style).with_message(doing)
}
