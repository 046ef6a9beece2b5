//! Implements `lockkeeper backup` and `restore`. Both work on the database itself, and need no key.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use lockkeeper_config::Settings;
use lockkeeper_store::{BackupHead, Location, Store};
use url::Url;

use crate::{
    cli::{bad_input, read_settings},
    data_dir::DataDir,
    progress, wiring,
};

#[derive(Args)]
pub struct BackupArgs {
    /// The backup, or - for a pipe
    file: PathBuf,
    /// The server's settings file, which names its database
    #[arg(long, value_name = "FILE", env = "LOCKKEEPER_CONFIG")]
    config: Option<PathBuf>,
}

pub fn back_up(BackupArgs { file, config }: BackupArgs) -> Result<()> {
    let (head, database) = with_settings(config.as_deref(), async |settings, folder| {
        ensure!(
            settings.database_url.is_some() || Store::is_in(folder.path()),
            "there is no database in {}; give the server's --config, or its LOCKKEEPER_DATA_DIR",
            folder.path().display()
        );
        let backed_up = write(wiring::location(settings, folder)?, &file).await;
        backed_up.map_err(|error| anyhow!("{} was not backed up: {error}", describe(settings, folder)))
    })?;
    eprintln!(
        "Backed up {database}. That holds no master key, and opens only with {}.",
        head.master_keys.join(" and ")
    );
    Ok(())
}

async fn write(location: Location<'_>, file: &Path) -> Result<BackupHead> {
    let cannot_write = |error| anyhow!("cannot write {}: {error}", file.display());
    let meter = progress::writing("Backing up", Some(file).filter(|file| *file != Path::new("-")));
    if file == Path::new("-") {
        return Ok(Store::back_up(location, BufWriter::new(meter.wrap_write(io::stdout().lock()))).await?);
    } else if file.exists() && !file.is_file() {
        let device = File::create(file).map_err(cannot_write)?;
        return Ok(Store::back_up(location, BufWriter::new(meter.wrap_write(device))).await?);
    }
    // An older backup of the same name stays until the new backup is complete.
    let file = file.canonicalize().or_else(|_| std::path::absolute(file))?;
    let new = tempfile::NamedTempFile::new_in(file.with_file_name("")).map_err(cannot_write)?;
    let head = Store::back_up(location, BufWriter::new(meter.wrap_write(&new))).await?;
    new.as_file().sync_all()?;
    new.persist(&file)?;
    Ok(File::open(file.with_file_name(""))?.sync_all().map(|()| head)?)
}

pub fn restore(BackupArgs { file, config }: BackupArgs) -> Result<()> {
    let from: Box<dyn Read> = if file == Path::new("-") {
        Box::new(io::stdin().lock())
    } else {
        Box::new(File::open(&file).map_err(|error| bad_input(format!("{}: {error}", file.display())))?)
    };
    let from = BufReader::new(progress::reading("Restoring", &file).wrap_read(from));
    let (head, database) = with_settings(config.as_deref(), async |settings, folder| {
        let restored = Store::restore(wiring::location(settings, folder)?, from).await;
        restored.map_err(|error| {
            anyhow!("nothing was restored from {} to {}: {error}", file.display(), describe(settings, folder))
        })
    })?;
    eprintln!(
        "Restored {database}, as it stood at {:.0}. Start the server with the master key {}.",
        head.made_at,
        head.master_keys.join(" and ")
    );
    Ok(())
}

fn with_settings(
    config: Option<&Path>,
    work: impl AsyncFnOnce(&Settings, &DataDir) -> Result<BackupHead>,
) -> Result<(BackupHead, String)> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let settings = read_settings(config)?;
    let folder = DataDir::of(&settings)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok((runtime.block_on(work(&settings, &folder))?, describe(&settings, &folder)))
}

/// Names the database for a message, without the URL's password.
fn describe(settings: &Settings, folder: &DataDir) -> String {
    match settings.database_url.as_deref().and_then(|url| Url::parse(url).ok()) {
        Some(url) => format!("the database {}{}", url.host_str().unwrap_or_default(), url.path()),
        None => format!("the database in {}", folder.path().display()),
    }
}
