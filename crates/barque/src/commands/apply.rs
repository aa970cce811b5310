//! `barque apply`.

pub mod settings;

use std::path::PathBuf;

use anyhow::Result;

use super::config;
use crate::changes::ChangeOptions;
use crate::context::Context;

#[derive(clap::Args)]
#[command(
    after_help = "A setting that the file leaves out goes back to its default, except for the version, the endpoint,\nthe extra names and what cannot change. `barque config show` prints the present settings as a file."
)]
pub struct Args {
    /// barque's own config file, or kubeadm's; - is standard input
    #[arg(short, long, alias = "config", value_name = "FILE")]
    file: PathBuf,
    #[command(flatten)]
    change: ChangeOptions,
}

pub async fn run(context: &Context, args: Args) -> Result<()> {
    let config = config::load(&args.file)?;
    settings::apply(context, &config, &args.change).await?.print(context);
    Ok(())
}
