//! Runs a proxy for a single command, with the policy and secrets from the command line. Only its audit records are
//! stored.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use jiff::Timestamp;
use lockkeeper_audit::Trail;
use lockkeeper_config::{ListKind, Settings};
use lockkeeper_control::{CheckedSecret, EphemeralSession, NewEphemeralSession, create_first_org};
use lockkeeper_credentials::Taint;
use lockkeeper_policy::{
    Actor, ActorKind, HumanDuration, Mode, Otherwise, PackageRule, Policy, Rule, StubRange, Target,
    address::{ConnectBy, ParentProxy},
};
use lockkeeper_proxy::{Proxy, ProxyCredentials, RecentRefusal};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Keyring, Store};
use prometheus_client::registry::Registry;

use super::{
    RunArgs, StartingJail,
    advice::{allow_flags, exemption_flags},
    approvals::{RunApprovals, RunAsker},
    env::SessionEnv,
    learn::Learning,
    packages, parent,
    ports::PortPair,
    profile::FromProfiles,
    secrets, server_addresses, summary,
};
use crate::{
    cli::{bad_input, own_command, policy, shell_word},
    data_dir::{DataDir, FIRST_ORG},
    descriptors::Descriptors,
    keys, wiring,
};

/// The checked policy, secrets and options of a `lockkeeper run` that starts its own proxy.
pub struct EmbeddedConfig {
    policy: Policy,
    package_rules: Vec<PackageRule>,
    secrets: Vec<CheckedSecret>,
    learn: Option<Learning>,
    parent: Option<ParentProxy>,
    config: Option<PathBuf>,
    org: String,
    program: String,
}

impl EmbeddedConfig {
    /// Adds to `key_files` each file that a key is read from.
    pub fn of(
        options: &RunArgs,
        profiles: &FromProfiles,
        settings: &Settings,
        key_files: &mut Vec<PathBuf>,
    ) -> Result<Self> {
        let mut policy = options
            .policy
            .as_deref()
            .map(policy::read)
            .transpose()?
            .map(|read| read.policy)
            .unwrap_or_default();
        if options.policy.is_none() {
            policy.egress.turn_on();
        }
        profiles.add_to(&mut policy.egress);
        policy::lists_for(&policy.egress, settings)?;
        let installers = packages::read(options)?;
        let google_token_url = wiring::google_token_url(settings)?;
        let secrets = secrets::read(options, profiles, installers.secrets, &google_token_url, key_files)?;
        let mut added = policy::typed_rules(&options.allow, ListKind::Allow)?;
        added.extend(profiles.allow.iter().cloned().chain(installers.rules));
        let in_lists =
            policy.egress.allow_lists.iter().filter_map(|name| settings.lists.rules.get(name)).flatten();
        let written: Vec<_> = policy.egress.allow.iter().chain(in_lists).chain(&added).collect();
        let package_rules = written.iter().filter_map(|rule| rule.packages.as_deref().cloned()).collect();
        secrets::check_inspected(&secrets, &written)?;
        let is_open = policy.egress.mode == Mode::Open || options.learn.is_some();
        let for_secrets = secrets::rules_for(&secrets, &written, is_open);
        added.extend(for_secrets);
        policy.egress.turn_on();
        let learn = options.learn.as_deref().map(|file| Learning::new(file, profiles)).transpose()?;
        if learn.is_some() {
            policy.egress.mode = Mode::Open;
        }
        if options.ask {
            policy.egress.unlisted = Otherwise::Ask;
            if policy.egress.mode != Mode::Allowlist || policy.egress.report_only {
                return Err(bad_input("--ask needs a policy with `mode: allowlist` and no report_only"));
            }
        }
        if policy.egress.mode == Mode::Off && !added.is_empty() {
            return Err(bad_input(
                "the policy's mode is off, so nothing that you add would pass; write `mode: allowlist` in it",
            ));
        }
        policy.egress.allow.extend(added);
        check_loopback(&policy.egress.allow, options)?;
        let program = options.command.first().map(Path::new).and_then(Path::file_name).unwrap_or_default();
        Ok(Self {
            policy,
            package_rules,
            secrets,
            learn,
            parent: parent::of_caller(settings, options.connect_by)?,
            config: options.config.clone(),
            org: options.org.clone().unwrap_or_else(|| FIRST_ORG.into()),
            program: program.display().to_string(),
        })
    }

    pub async fn run(
        self,
        sandbox: StartingJail,
        settings: &Settings,
        folder: &DataDir,
        callers_umask: rustix::fs::Mode,
    ) -> Result<u8> {
        let Self { policy, package_rules, secrets, learn, parent, config, org, program } = self;
        let secret_hosts: Vec<_> =
            secrets.iter().map(|secret| (secret.name.clone(), secret.binding.hosts.clone())).collect();
        let secret_at = |target: &Target| {
            let is_there = |hosts: &[Rule]| hosts.iter().any(|rule| rule.allows_target(target));
            secret_hosts.iter().find(|(_, hosts)| is_there(hosts)).map(|(name, _)| name)
        };
        let is_by_address = parent.as_ref().is_some_and(|parent| parent.connect_by == ConnectBy::Address);
        let descriptors = Descriptors::claim();
        let mut metrics = Registry::default();
        let egress = policy.egress.clone();
        let has_indexes = !package_rules.is_empty();
        let lacking_index = packages::installed_by(&program).filter(|_| !has_indexes);
        let (store, dialer) = tokio::join!(
            biased;
            open_store(settings, folder),
            async { wiring::dialer(settings, parent, server_addresses(settings, folder), descriptors) }
        );
        let store = store?;
        let (dialer, roots) = dialer?;

        // A throwaway master key is enough, since nothing that this keyring seals outlasts the process.
        let keyring = Arc::new(Keyring::new(&Keyring::generate_master_key())?);
        let trail = Trail::new(store.clone(), &mut metrics);
        let actor = Actor { kind: ActorKind::Person, id: env::var("USER").unwrap_or_else(|_| "run".into()) };
        let ports = [("published", &sandbox.ports.published), ("host_ports", &sandbox.ports.of_host)];
        let listed = |pairs: &[PortPair]| Vec::from_iter(pairs.iter().map(ToString::to_string)).join(", ");
        let ports = ports
            .into_iter()
            .filter(|(_, pairs)| !pairs.is_empty())
            .map(|(key, pairs)| (key, listed(pairs)))
            .collect();
        let new = NewEphemeralSession {
            org: wiring::org(&store, &org).await?,
            actor,
            policy,
            package_rules,
            secrets,
            program,
            ports,
        };
        let (mut ephemeral, standalone) = EphemeralSession::open(new, &keyring, &trail)?;
        let ca_pem = standalone.authority.pem.clone();
        let placeholders = std::mem::take(&mut ephemeral.placeholders);
        let session_env = SessionEnv {
            env: placeholders.env,
            files: placeholders.files,
            ca_bundle: roots.to_pem() + &ca_pem,
            ca_pem,
        };

        let state_deps = wiring::state_deps(settings, descriptors, &store, &keyring, &dialer);
        let org_row = standalone.org.clone();
        let session_row = standalone.session.clone();
        let replica = ReplicaState::standalone(state_deps, standalone);
        let own_command = own_command(config.as_deref(), folder);
        let approvals = Arc::new(RunApprovals {
            folder: folder.clone(),
            org: org_row,
            session: session_row,
            keyring: keyring.clone(),
            replica: replica.clone(),
            trail: trail.clone(),
            own_command: own_command.clone(),
            opened: Default::default(),
        });
        let options = lockkeeper_proxy::ProxyOptions {
            stub_range: StubRange::default(),
            balancers: Vec::new(),
            ..wiring::proxy_options(settings, descriptors)
        };
        let cache = wiring::secret_cache(settings, &store, &keyring, &replica, &trail, &dialer);
        let taint = Arc::new(Taint { store, replica: replica.clone(), trail: trail.clone() });
        let proxy = Proxy::new(
            replica.clone(),
            trail.clone(),
            ProxyCredentials { secrets: cache.clone(), connections: None, taint },
            Vec::new(),
            Arc::new(RunAsker(approvals.clone())),
            options,
            &mut metrics,
        );
        let tidied = cache.clone();
        let tidying = tokio::spawn(wiring::keep_tidy(dialer, move || {
            replica.tidy();
            tidied.tidy();
        }));
        let writing = trail.clone();
        tokio::spawn(async move { writing.write().await });

        let status = sandbox.run(session_env, |sockets| proxy.clone().serve(sockets)).await;
        // What the command sent last may still be on its way.
        proxy.drain(HumanDuration::seconds(1)).await;
        approvals.close().await;
        tidying.abort();
        cache.revoke_all().await;
        ephemeral.end(&trail, *status.as_ref().unwrap_or(&lockkeeper_jail::FAILED));
        wiring::flush(&trail).await?;

        if has_indexes && !matches!(status, Ok(0)) {
            packages::print_causes(&trail, &ephemeral).await;
        }
        let refusals =
            RecentRefusal::latest(&trail, &ephemeral.org, &ephemeral.id, Timestamp::UNIX_EPOCH).await;
        let advice = |mut wanted: summary::MissingRules| {
            wanted.inspected.retain(|target| secret_at(target).is_none());
            let strict = BTreeSet::from_iter(wanted.foreign.iter().filter_map(secret_at));
            let flags: String = strict.iter().map(|name| format!(" --other-credentials {name}")).collect();
            let lines = [
                lacking_index
                    .filter(|_| !wanted.unlisted.is_empty())
                    .map(|kind| format!("To install packages, and let nothing else out: --packages {kind}")),
                allow_flags(wanted.unlisted, &egress, settings, &org)
                    .map(|flags| format!("To let it through:{flags}")),
                exemption_flags(&wanted.inspected, &egress, settings, &org)
                    .map(|flags| format!("To relay its TLS unopened:{flags}")),
                (!flags.is_empty()).then(|| format!("If that host issues tokens of its own:{flags}")),
                (is_by_address && wanted.has_no_route).then(|| {
                    "If your proxy takes only names, or only it can look them up: --connect-by name".into()
                }),
                wanted.has_unanswered.then(|| {
                    format!(
                        "To answer in time, keep this open in another terminal: {own_command} approval watch"
                    )
                }),
            ];
            lines.into_iter().flatten().collect()
        };
        let org = if org == FIRST_ORG { String::new() } else { format!(" --org {}", shell_word(&org)) };
        summary::print(
            refusals,
            advice,
            &format!("{own_command} audit list{org} --session {}", ephemeral.id),
        );
        // If the command did not start, there is nothing to learn a policy from.
        if let Some(learning) = learn.filter(|_| !matches!(status, Err(_) | Ok(125..=127))) {
            learning.write(&trail, &ephemeral, callers_umask).await?;
        }
        status
    }
}

/// Opens the store, and sets up a new store as `serve` would. A store that is already set up needs no master key.
async fn open_store(settings: &Settings, folder: &DataDir) -> Result<Arc<Store>> {
    let _set_up = folder.lock_for_set_up();
    let store = wiring::store(settings, folder).await?;
    if store.is_unused().await? {
        let (keyring, _) = keys::ExistingKeys::read(folder)?.complete(folder, &store).await?;
        create_first_org(&store, &keyring, FIRST_ORG).await?;
        store.empty_outbox().await?;
    }
    Ok(store)
}

/// Warns of a rule that names loopback. Those names are in `NO_PROXY`, since the command may serve on the sandbox's own
/// loopback, so their traffic does not reach the proxy. A `packages` rule would then check and record nothing, so it is
/// refused.
fn check_loopback(rules: &[Rule], options: &RunArgs) -> Result<()> {
    let is_own = |rule: &&Rule| matches!(rule.host.base().as_str(), "localhost" | "127.0.0.1" | "::1");
    let is_set = options.env.iter().any(|asked| asked.as_encoded_bytes().starts_with(b"no_proxy="));
    let mut own = rules.iter().filter(is_own).filter(|_| !is_set);
    if let Some(rule) = own.clone().find(|rule| rule.packages.is_some()) {
        return Err(bad_input(format!(
            "{rule} is on loopback, which the command reaches without the proxy; give the index a name, and list that in network.private_hosts"
        )));
    } else if let Some(rule) = own.next() {
        let port = rule.port.map_or_else(|| "PORT".into(), |port| port.to_string());
        eprintln!(
            "warning: {rule} is the sandbox's own loopback. For this machine's, write --host-port {port}"
        );
    }
    Ok(())
}
