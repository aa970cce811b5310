//! One module for each command.

pub mod agent;
pub mod apply;
pub mod backup;
pub mod certs;
pub mod config;
pub mod doctor;
pub mod down;
pub mod init;
pub mod join;
pub mod kubeconfig;
pub mod kubectl;
pub mod logs;
pub mod node;
pub mod proxy;
pub mod recover;
pub mod reset;
pub mod restore;
pub mod rotate;
pub mod san;
pub mod status;
pub mod token;
pub mod up;
pub mod upgrade;
pub mod user;
pub mod verify;
