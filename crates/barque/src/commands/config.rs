//! `barque config`, and reading the file that `--config` names.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use barque_artifacts::{EtcdWanted, Program, Shelf, Wanted, default_kubernetes, tested_in, version_note};
use barque_core::config::{self, Config};
use barque_core::spec::{ClusterSpec, Passthrough};
use barque_core::version::Version;
use barque_core::{Invalid, yaml};
use barque_host::tools;
use serde_json::json;

use crate::context::{Context, cluster_record};
use crate::ui;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a file, barque's own or kubeadm's, without a cluster
    Validate(FileArgs),
    /// Print a file's settings in barque's form, with the defaults; without a file, this cluster's
    Show(FileArgs),
    /// Print the JSON Schema of barque's file, for editors
    Schema,
}

#[derive(clap::Args)]
pub struct FileArgs {
    /// The file, or - for standard input
    file: Option<PathBuf>,
    /// The same, as kubeadm spells it
    #[arg(long, short = 'f', alias = "file", value_name = "FILE", conflicts_with = "file")]
    config: Option<PathBuf>,
}

/// A text file that a config file names, relative to that.
pub fn read_beside(config: &Path, file: &str) -> Result<barque_core::secret::Secret, Invalid> {
    let path = config.parent().unwrap_or(Path::new("")).join(file);
    let bytes = barque_host::files::read(&path).map_err(|error| Invalid(error.to_string()))?;
    let text = String::from_utf8(bytes.ok_or_else(|| Invalid(format!("{} does not exist", path.display())))?);
    text.map(Into::into).map_err(|_| Invalid(format!("{} is not text in UTF-8", path.display())))
}

/// A file, or the YAML and JSON files directly in a folder, as kubectl takes them.
fn read_manifest(path: &Path) -> Result<(String, barque_core::secret::Secret), Invalid> {
    let is_manifest = |file: &PathBuf| {
        file.extension().is_some_and(|kind| ["yaml", "yml", "json"].iter().any(|known| kind == *known))
    };
    let paths = if path.is_dir() {
        barque_host::files::list(path)
            .map_err(|error| Invalid(error.to_string()))?
            .into_iter()
            .filter(is_manifest)
            .collect()
    } else {
        vec![path.to_owned()]
    };
    let mut objects = Vec::new();
    for file in paths {
        let bytes = barque_host::files::read(&file).map_err(|error| Invalid(error.to_string()))?;
        objects.extend(config::objects(
            &file.display().to_string(),
            &bytes.ok_or_else(|| Invalid(format!("{} does not exist", file.display())))?,
        )?);
    }
    let text = json!(objects).to_string().into();
    barque_agent::manifests::packed(&text).map_err(|reason| Invalid(format!("{}: {reason}", path.display())))?;
    Ok((barque_pki::identity::file_digest(&text), text))
}

/// For downloads before there is a cluster.
pub fn proxy(config: &Config, spec: &ClusterSpec) -> Option<barque_artifacts::Proxy> {
    let mut settings = barque_plan::node_settings::planned(&"barque".parse().ok()?, spec);
    settings.secrets.clone_from(&config.contents);
    barque_agent::records::proxy(&settings)
}

/// Prints its warnings.
pub fn load(path: &Path) -> Result<Config> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    let opened = std::fs::File::open(if name == "-" { Path::new("/dev/stdin") } else { path });
    let read = opened.and_then(|file| file.take(config::LARGEST_FILE as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Invalid(format!("cannot read {name}: {error}")))?;
    let mut config = Config::parse(&name, &bytes)?;
    config.read_files(|file| {
        let content = read_beside(path, file)?;
        Ok((barque_pki::identity::file_digest(&content), content))
    })?;
    config.read_manifests(|entry| read_manifest(&path.parent().unwrap_or(Path::new("")).join(entry)))?;
    config.warnings.iter().for_each(|warning| ui::warn(warning));
    let recipients = config.over(&ClusterSpec::new(Version::default(), [0, 0, 0, 0].into()))?.backup.recipients;
    barque_artifacts::backup::Lock::Recipients(recipients)
        .check()
        .map_err(|reason| Invalid(format!("spec.backup.recipients: {reason}")))?;
    Ok(config)
}

/// barque looks nothing up online, so `stable-1.33` means the release of 1.33 that it is tested with.
pub fn version(config: &Config) -> Result<Option<Version>, Invalid> {
    let of_series = |(major, minor)| {
        tested_in((major, minor)).ok_or_else(|| {
            Invalid(format!("barque knows no release of Kubernetes {major}.{minor}: name a full version"))
        })
    };
    Ok(config.version().or(config.series.map(of_series).transpose()?))
}

/// Asks the scheduler itself, which is the only judge of its configuration.
pub async fn check_scheduler(spec: &ClusterSpec, mut shelf: Shelf, may_download: bool) -> Result<()> {
    if spec.scheduler == Passthrough::default() {
        return Ok(());
    }
    if !may_download {
        shelf.settings.sources.0.clear();
    }
    let scheduler = match shelf.get(Program::KubeScheduler, &ui::Downloads::default()).await {
        Err(_) if !may_download => {
            ui::warn("the scheduler's settings were not checked, because kube-scheduler is not on this machine yet");
            return Ok(());
        }
        found => found?.path,
    };
    let extra: Vec<String> =
        spec.scheduler.extra_args.0.iter().map(|arg| format!("--{}={}", arg.name, arg.value)).collect();
    // It builds every plugin and exits, without dialling the server that it is given.
    let trial =
        ["--config=/dev/stdin", "--master=http://127.0.0.1:1", "--secure-port=0", "--write-config-to=/dev/null"];
    let arguments: Vec<&str> = extra.iter().map(String::as_str).chain(trial).collect();
    if let Err(error) =
        tools::run(&scheduler, &arguments, &barque_plan::files::scheduler(spec, Path::new("")).to_string()).await
    {
        let said = std::error::Error::source(&error).map(ToString::to_string).unwrap_or_default();
        let reason = said
            .rsplit_once("err=")
            .or_else(|| said.rsplit_once("Error: "))
            .map_or(said.as_str(), |(_, reason)| reason);
        bail!(Invalid(format!(
            "kube-scheduler refuses its settings: {}",
            reason.trim_matches('"').replace("\\\"", "\"")
        )));
    }
    Ok(())
}

pub fn spec_of(config: &Config) -> Result<ClusterSpec> {
    let version = version(config)?.unwrap_or_else(default_kubernetes);
    version_note(version)?.inspect(|note| ui::warn(note));
    let address = config
        .ranges()
        .map(|ranges| ranges.primary.addr())
        .or(config.founder.address)
        .or_else(|| config.inventory.masters.first()?.own_address())
        .unwrap_or([0, 0, 0, 0].into());
    let spec = config.over(&ClusterSpec::new(version, address))?;
    spec.validate()?;
    Ok(spec)
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::Schema => ui::result(&format!("{:#}", config::schema())),
        Command::Validate(args) => {
            let path = args
                .file
                .or(args.config)
                .ok_or_else(|| Invalid("name the file to check: barque config validate FILE".into()))?;
            let config = load(&path)?;
            let spec = spec_of(&config)?;
            check_scheduler(
                &spec,
                Shelf::new(context.user_programs()?, Wanted { kubernetes: spec.version, etcd: EtcdWanted::Any }),
                false,
            )
            .await?;
            let reservation = if config.warnings.is_empty() { "" } else { ", apart from the warnings above" };
            context.print(
                &json!({"valid": true, "warnings": config.warnings}),
                &format!("{} is valid{reservation}.", path.display()),
            );
        }
        Command::Show(args) => {
            let (name, spec) = match (args.file.or(args.config), context.local_master()?) {
                (None, Some(records)) => (json!(records.copy.state.name), json!(records.copy.state.spec)),
                (None, None) if context.is_remote() || context.remembered()?.is_some() => {
                    let (mut record, cluster) = cluster_record(&context.api().await?).await?;
                    (json!(cluster.name), record["spec"].take())
                }
                (path, _) => {
                    let config = path.as_deref().map(load).transpose()?.unwrap_or_default();
                    (json!(config.name.as_ref().map_or("barque", |name| name.as_str())), json!(spec_of(&config)?))
                }
            };
            let document =
                json!({"apiVersion": "barque.dev/v1", "kind": "Cluster", "metadata": {"name": name}, "spec": spec});
            context.print(&document, &yaml::to_string(&document));
        }
    }
    Ok(())
}
