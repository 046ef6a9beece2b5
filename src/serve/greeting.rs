//! What `serve` says once it is ready.

use std::{env, io::Write, path::Path};

use lockkeeper_config::Settings;

use super::listeners::Listeners;
use crate::{
    cli::shell_word,
    data_dir::{DataDir, FIRST_ORG},
};

pub fn print(settings: &Settings, folder: &DataDir, listeners: &Listeners, is_new: bool) {
    let [proxy, api] = listeners.addresses;
    tracing::info!(%proxy, %api, version = env!("CARGO_PKG_VERSION"), "listening");

    let data = match settings.database_url {
        Some(_) => "PostgreSQL".to_owned(),
        None => folder.path().display().to_string(),
    };
    let mut text =
        format!("Lockkeeper is ready.\n  proxy  http://{proxy}\n  API    http://{api}\n  data   {data}\n\n");
    let lockkeeper = command(settings, folder);
    if is_new {
        text += &format!(
            "The organisation \"{FIRST_ORG}\" is new, and has no internet access. In another terminal:\n  \
             {lockkeeper} policy allow example.org\n  \
             {lockkeeper} session exec -- curl -sSI https://example.org https://example.net\n"
        );
    } else {
        text += "To see what sandboxes have done, in another terminal:\n";
    }
    // Nobody may be reading, and that is no reason to stop.
    writeln!(std::io::stdout(), "{text}  {lockkeeper} audit list").ok();
}

/// How to start this program from any folder, so that it finds this server.
fn command(settings: &Settings, folder: &DataDir) -> String {
    let absolute = |path: &Path| {
        shell_word(&std::path::absolute(path).unwrap_or_else(|_| path.into()).to_string_lossy())
    };
    let program = env::args().next().unwrap_or_else(|| "lockkeeper".into());
    let program = if program.contains('/') { absolute(program.as_ref()) } else { shell_word(&program) };
    match settings.data_dir.is_some() || env::var_os("LOCKKEEPER_DATA_DIR").is_some() {
        true => format!("LOCKKEEPER_DATA_DIR={} {program}", absolute(folder.path())),
        false => program,
    }
}
