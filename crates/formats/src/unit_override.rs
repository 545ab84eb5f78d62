//! The systemd drop-in, `override.conf`, that keeps the selected config across reboots.

pub const DEFAULT_PATH: &str = "/etc/systemd/system/nvidia-mig-manager.service.d/override.conf";

const VARIABLE: &str = "MIG_PARTED_SELECTED_CONFIG";

/// `existing` with `name` as the selection. Its other settings stay, such as a custom config file.
pub fn select(existing: &str, name: &str) -> String {
    let escape = |c: char| match c {
        '%' => "%%".to_owned(),
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    let ours = format!("Environment=\"{VARIABLE}={}\"", name.chars().map(escape).collect::<String>());
    let mut lines: Vec<_> = existing.lines().filter(|line| !sets_only_the_selection(line)).collect();
    // The last assignment wins, also over one that shares its line with other variables.
    if lines.iter().map(|line| line.trim()).rfind(|line| line.starts_with('[')) != Some("[Service]") {
        lines.push("[Service]");
    }
    lines.push(&ours);
    lines.join("\n") + "\n"
}

fn sets_only_the_selection(line: &str) -> bool {
    let Some(value) = line.trim().strip_prefix("Environment=") else { return false };
    match value.strip_prefix('"').and_then(|value| value.strip_suffix('"')) {
        Some(quoted) => {
            quoted.starts_with(VARIABLE) && !quoted.replace("\\\\", "").replace("\\\"", "").contains('"')
        }
        None => value.starts_with(VARIABLE) && !value.contains(' '),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_selection_is_replaced_and_other_settings_stay() {
        let before = "[Service]\nEnvironment=\"MIG_PARTED_SELECTED_CONFIG=old\"\nEnvironment=\"MIG_PARTED_CONFIG_FILE=/x\"\n";
        let after = "[Service]\nEnvironment=\"MIG_PARTED_CONFIG_FILE=/x\"\nEnvironment=\"MIG_PARTED_SELECTED_CONFIG=new\"\n";
        assert_eq!(select(before, "new"), after);
        let shared = "[Service]\nEnvironment=\"MIG_PARTED_SELECTED_CONFIG=old\" \"A=b\"\n[Unit]\n";
        assert_eq!(
            select(shared, "new"),
            format!("{shared}[Service]\nEnvironment=\"MIG_PARTED_SELECTED_CONFIG=new\"\n")
        );
    }

    #[test]
    fn a_name_cannot_add_settings() {
        let written = select("", "a\"\nExecStart=/bin/sh %h\\");
        assert_eq!(
            written,
            "[Service]\nEnvironment=\"MIG_PARTED_SELECTED_CONFIG=a\\\"\\x0aExecStart=/bin/sh %%h\\\\\"\n"
        );
        assert_eq!(select(&written, "b"), select("", "b"));
    }
}
