//! The flags of `barque apply`.

use std::path::PathBuf;

use crate::cluster::rollout::ChangeOptions;

#[derive(clap::Args)]
#[command(after_help = "If the file lists control-plane nodes, barque logs in to each host with ssh, and builds or \
                        changes the cluster there. Otherwise it changes only the settings.\nA setting that the file \
                        leaves out goes back to its default, except for the versions, the endpoint, the extra and \
                        public names, security, network.routing, and what cannot change. Before it removes or \
                        restarts anything, apply shows its plan and asks.\nIf apply is interrupted, run it again.")]
pub struct Args {
    /// barque's own config file, or kubeadm's; - is standard input
    #[arg(short, long, alias = "config", value_name = "FILE")]
    pub file: PathBuf,
    /// Remove and reset the nodes that the file does not list, and delete the namespaces, volumes, claims and CRDs
    /// that have left its manifests
    #[arg(long)]
    pub prune: bool,
    /// Take over the kubeadm cluster that runs on the listed hosts, with the settings that it has
    #[arg(long, conflicts_with_all = ["prune", "bundle"])]
    pub adopt: bool,
    /// Give the hosts their programs and images from this bundle
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
    /// This release of barque for hosts of another architecture; a bundle for them holds one too
    #[arg(long, value_name = "FILE")]
    pub binary: Option<PathBuf>,
    /// The id of the plan that `apply` on another machine has shown to the operator
    #[arg(long, hide = true)]
    pub plan: Option<String>,
    #[command(flatten)]
    pub change: ChangeOptions,
}
