//! Publishes the settings that workers follow.

use anyhow::Result;
use barque_cluster::api::Api;
use barque_cluster::store::Store;
use barque_plan::node_settings::{self, CONFIG_MAP, config_map_path};
use barque_plan::objects;

use crate::agent::Agent;

pub(super) async fn keep(agent: &Agent, api: &Api, store: &Store) -> Result<()> {
    if agent.host().is_local() {
        return Ok(());
    }
    // Read before the state, so that a master that lags can never send the workers back a stage.
    let found = api.get(&config_map_path(CONFIG_MAP)).await?;
    let state = store.snapshot().await?.state;
    let data = node_settings::bulletin(&state, &agent.identity_in(&state)?);
    match found {
        Some(map) if map["data"] == data => {}
        Some(mut map) => {
            map["data"] = data;
            api.replace(&config_map_path(CONFIG_MAP), &map).await?;
        }
        None => drop(api.create(&objects::config_map(CONFIG_MAP, data)).await?),
    }
    Ok(())
}
