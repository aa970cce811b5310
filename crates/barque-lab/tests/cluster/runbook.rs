//! The commands of docs/recovery.md, run as they are written there.

use barque_lab::{Host, Outcome};

const PAGE: &str = include_str!("../../../../docs/recovery.md");

/// A question on the terminal is answered with yes.
#[track_caller]
pub fn runbook(host: &Host, command: &str) -> Outcome {
    assert!(PAGE.contains(&format!("`{command}`")), "docs/recovery.md lacks `{command}`");
    host.sh(&command.replacen("barque ", "barque --yes ", 1))
}

#[test]
fn every_command_of_the_page_is_run_by_a_test() {
    let tests = [include_str!("disasters.rs"), include_str!("repairs.rs")]
        .concat()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let calls: Vec<&str> = tests.split("runbook(").skip(1).filter_map(|rest| rest.split('"').nth(1)).collect();
    let commands: Vec<&str> = PAGE.split('`').skip(1).step_by(2).filter(|code| code.starts_with("barque ")).collect();
    assert!(commands.len() > 10);
    for command in commands {
        assert!(calls.contains(&command), "no test runs `{command}`");
    }
}
