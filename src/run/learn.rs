//! Implements `--learn`, which writes the smallest policy or profile that allows what a command reached.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::Permissions,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use lockkeeper_audit::{RecordSearch, Trail};
use lockkeeper_control::EphemeralSession;
use lockkeeper_policy::{Decision, Rule, Target};
use rustix::fs::{Access, Mode, access};
use serde_json::{Value, json};

use super::{
    profile::{FromProfiles, is_file_name},
    summary::recorded_host,
};
use crate::cli::{bad_input, shell_word};

/// Holding a `Learning` means that its file could be written when the command began, so that what the run learns is
/// not lost.
pub struct Learning {
    file: PathBuf,
    /// The run's profiles, which the file names.
    profiles: Vec<PathBuf>,
    /// The profiles' rules and their secrets' hosts. A learned rule for one of those hosts would widen it.
    known: Vec<Rule>,
}

impl Learning {
    pub fn new(file: &Path, profiles: &FromProfiles) -> Result<Self> {
        let problem = |why: &dyn std::fmt::Display| bad_input(format!("--learn {}: {why}", file.display()));
        if file.symlink_metadata().is_ok_and(|facts| facts.len() > 0 || !facts.is_file()) {
            return Err(problem(&"it exists already; remove it, or name another file"));
        }
        access(folder_of(file), Access::WRITE_OK).map_err(|error| problem(&error))?;
        let of_secrets =
            profiles.secrets.iter().flat_map(|(_, secret)| secret.hosts.iter().chain(&secret.git));
        let known = profiles.allow.iter().chain(of_secrets).cloned().collect();
        Ok(Self { file: file.into(), profiles: profiles.named.clone(), known })
    }

    pub async fn write(&self, trail: &Trail, ephemeral: &EphemeralSession, umask: Mode) -> Result<()> {
        let Self { file, profiles, known } = self;
        let rules = rules(trail, ephemeral, known).await?;
        let (flag, document) = match profiles.as_slice() {
            [] => ("--policy", json!({"egress": {"mode": "allowlist", "allow": rules}})),
            _ => ("--profile", json!({"profiles": profiles, "allow": rules})),
        };
        let policy = serde_saphyr::to_string(&document)?;
        // The policy goes to a temporary file that is then renamed, since the command could have left a link at `file`.
        let save = || -> std::io::Result<_> {
            let mut new = tempfile::NamedTempFile::new_in(folder_of(file))?;
            new.write_all(policy.as_bytes())?;
            new.as_file().set_permissions(Permissions::from_mode(0o666 & !umask.bits()))?;
            Ok(new.persist(file)?)
        };
        save().with_context(|| format!("cannot write {}; the policy is:\n{policy}", file.display()))?;
        let listed: String = rules.iter().map(|rule| format!("  {rule}\n")).collect();
        let what = if rules.is_empty() { "nothing." } else { "these:" };
        let name = file.to_string_lossy();
        let file = shell_word(&if is_file_name(&name) { name.into() } else { format!("./{name}") });
        writeln!(
            std::io::stderr(),
            "The command reached {what}\n{listed}To allow no more, run it with: {flag} {file}"
        )
        .ok();
        Ok(())
    }
}

/// Returns a rule for each host and port that the session reached and that is not `known`, with no wildcards. A host is listed without a port
/// only if both port 80 and port 443 were used.
async fn rules(trail: &Trail, ephemeral: &EphemeralSession, known: &[Rule]) -> Result<Vec<String>> {
    let mut ports_of = BTreeMap::<_, BTreeSet<_>>::new();
    let session = Some(ephemeral.id.to_string());
    let decision = Some(Decision::Allow);
    let mut search = RecordSearch { session, decision, limit: 1000, ..RecordSearch::default() };
    loop {
        let found = trail.search(&ephemeral.org, &search).await?;
        for record in &found.records {
            let host = record.get("host").and_then(Value::as_str).and_then(recorded_host);
            let port = record.get("port").and_then(Value::as_u64).and_then(|port| port.try_into().ok());
            if let Some(target) = host.zip(port).map(|(host, port)| Target { host, port })
                && !known.iter().any(|rule| rule.allows_target(&target))
            {
                ports_of.entry(target.host.to_string()).or_default().insert(target.port);
            }
        }
        search.after = found.next;
        if search.after.is_none() {
            break;
        }
    }
    let mut rules = Vec::new();
    for (host, mut ports) in ports_of {
        if ports.is_superset(&[80, 443].into()) {
            ports.retain(|port| !matches!(port, 80 | 443));
            rules.push(host.clone());
        }
        rules.extend(ports.iter().map(|port| format!("{host}:{port}")));
    }
    Ok(rules)
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
