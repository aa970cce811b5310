//! Setting a host up, here or over SSH, for the commands.

pub mod cert_dir;
pub mod checks;
pub mod co_founder;
pub mod enrol;
pub mod new_epoch;
pub mod request;
pub mod ssh;
pub mod switch;
pub mod this_host;
