//! Adds profiles to the flags. Lists add up. For anything else a flag wins, and then the profile that was named first.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf, absolute},
};

use anyhow::Result;
use lockkeeper_policy::{Egress, Otherwise, Rule};

use super::{Profile, Source, VariableSecret, below_home, resolved, text_of};
use crate::run::RunArgs;

/// What the profiles hold that no flag can stand for.
#[derive(Default)]
pub struct FromProfiles {
    /// The profiles that the flags name, in words that mean the same in any folder.
    pub named: Vec<PathBuf>,
    /// The profiles that were read, by their text if they are built in.
    built_in: Vec<&'static str>,
    pub files: Vec<PathBuf>,
    pub allow: Vec<Rule>,
    egress: Vec<Egress>,
    /// Each secret with its variable.
    pub secrets: Vec<(String, VariableSecret)>,
    pub home_files: BTreeMap<OsString, String>,
    pub git_settings: Vec<(String, String)>,
}

pub fn merge(options: &mut RunArgs) -> Result<FromProfiles> {
    let mut merged = FromProfiles::default();
    for named in std::mem::take(&mut options.profiles) {
        let source = Source::of(&named, "".as_ref())?;
        merged.named.push(if let Source::File(path) = &source { absolute(path)? } else { named });
        merged.add(source, options)?;
    }
    Ok(merged)
}

impl FromProfiles {
    /// Whether the profiles say anything that a server's session decides for itself.
    pub fn has_network(&self) -> bool {
        !self.allow.is_empty() || !self.egress.is_empty() || !self.secrets.is_empty()
    }

    /// Adds the profiles' `egress` sections, apart from their allow rules.
    pub fn add_to(&self, egress: &mut Egress) {
        for more in self.egress.iter().rev() {
            egress.deny.extend(more.deny.iter().cloned());
            egress.allow_lists.extend(more.allow_lists.iter().cloned());
            egress.deny_lists.extend(more.deny_lists.iter().cloned());
            if more.wait != Egress::default().wait {
                egress.wait = more.wait;
            }
        }
    }

    fn add(&mut self, source: Source, options: &mut RunArgs) -> Result<()> {
        let profile = source.read()?;
        // A profile counts once, however often it is named, so profiles may name each other.
        let folder = match source {
            Source::BuiltIn(text) if self.built_in.contains(&text) => return Ok(()),
            Source::BuiltIn(text) => {
                self.built_in.push(text);
                PathBuf::new()
            }
            Source::File(path) => {
                let real = path.canonicalize()?;
                if self.files.iter().any(|known| known.canonicalize().is_ok_and(|known| known == real)) {
                    return Ok(());
                }
                let folder = path.with_file_name("");
                self.files.push(path);
                folder
            }
        };
        let included = profile.profiles.clone();
        self.take(profile, &folder, options);
        included.iter().try_for_each(|named| self.add(Source::of(named, &folder)?, options))
    }

    fn take(&mut self, profile: Profile, folder: &Path, options: &mut RunArgs) {
        self.allow.extend(profile.rules().cloned());
        options.ask |=
            profile.ask || profile.egress.as_ref().is_some_and(|egress| egress.unlisted == Otherwise::Ask);
        self.egress.extend(profile.egress);
        self.secrets.extend(profile.secrets);
        for (path, text) in profile.files {
            self.home_files.entry(below_home(&path).into()).or_insert(text);
        }
        // Of two values for git or for a variable, the later one wins.
        let values = |value: &serde_json::Value| {
            value.as_array().map_or_else(|| vec![text_of(value)], |all| all.iter().map(text_of).collect())
        };
        let git = profile
            .git
            .iter()
            .flat_map(|(key, value)| values(value).into_iter().map(|value| (key.clone(), value)));
        self.git_settings.splice(..0, git);
        options.env.splice(..0, profile.env.into_iter().map(Into::into));

        let path = |path: PathBuf| resolved(&path, folder);
        options.mounts.splice(..0, profile.mounts.into_iter().map(|mount| path(mount).into()));
        options.secret_files.extend(profile.secret_files.into_iter().map(path));
        options.publish.extend(profile.publish.into_iter().map(|typed| typed.0));
        options.host_ports.extend(profile.host_ports.into_iter().map(|typed| typed.0));
        options.hide_checkout |= profile.hide_checkout;
        fill(&mut options.policy, profile.policy.map(path));
        fill(&mut options.session, profile.session.map(path));
        fill(&mut options.config, profile.config.map(path));
        fill(&mut options.connect_by, profile.connect_by);
        fill(&mut options.org, profile.org);
        fill(&mut options.home, profile.home.map(|typed| typed.0));
        fill(&mut options.unix_sockets, profile.unix_sockets);
        let limits = &mut options.limits;
        fill(&mut limits.memory, profile.memory.map(|typed| typed.0));
        fill(&mut limits.cpus, profile.cpus.map(|typed| typed.0));
        fill(&mut limits.pids, profile.pids.map(|typed| typed.0));
        fill(&mut limits.timeout, profile.timeout.map(|typed| typed.0));
    }
}

fn fill<T>(flag: &mut Option<T>, value: Option<T>) {
    if flag.is_none() {
        *flag = value;
    }
}
