//! Finds the proxy that the caller's own tools use, so that `run` leaves the network the same way.

use std::env;

use anyhow::Result;
use lockkeeper_config::Settings;
use lockkeeper_policy::address::{ConnectBy, DirectHosts, ParentProxy};

use crate::{cli::bad_input, wiring};

/// Returns the parent that the settings name, or else the one in the caller's variables. `connect_by` overrides both.
pub fn of_caller(settings: &Settings, connect_by: Option<ConnectBy>) -> Result<Option<ParentProxy>> {
    let parent = match wiring::parent_proxy(settings)? {
        None => of_variables()?,
        named => named,
    };
    Ok(parent.map(|parent| ParentProxy { connect_by: connect_by.unwrap_or(parent.connect_by), ..parent }))
}

fn of_variables() -> Result<Option<ParentProxy>> {
    let first_set = |names: [&'static str; 2]| {
        names
            .into_iter()
            .find_map(|name| Some((name, env::var(name).ok().filter(|text| !text.trim().is_empty())?)))
    };
    let Some((name, url)) = first_set(["https_proxy", "HTTPS_PROXY"]) else { return Ok(None) };
    let (_, no_proxy) = first_set(["no_proxy", "NO_PROXY"]).unwrap_or_default();
    if no_proxy.trim() == "*" {
        return Ok(None);
    }
    let (target, credentials) =
        ParentProxy::read_url(&url).map_err(|why| bad_input(format!("{name}: {why}")))?;
    Ok(Some(ParentProxy {
        target,
        credentials,
        connect_by: ConnectBy::Address,
        except: DirectHosts::of_variable(&no_proxy),
    }))
}
