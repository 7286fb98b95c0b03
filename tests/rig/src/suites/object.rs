//! What the build prints, and what the finished module imports.

use anyhow::{ensure, Result};
use rig::build::module;
use rig::process::Run;
use rig::{files, Flavour, Job, Kernel, Module, Sim};

pub fn jobs() -> Vec<Job> {
    vec![
        Job::host("object/portable/no_warning", || {
            no_warning(Flavour::Portable)
        }),
        Job::host("object/rfl/no_warning", || no_warning(Flavour::Rfl)),
        Job::host("object/portable/no_gpl_only_import", no_gpl_only_import),
        Job::host("object/portable/cannot_panic", || {
            cannot_panic(Flavour::Portable)
        }),
        Job::host("object/rfl/cannot_panic", || cannot_panic(Flavour::Rfl)),
        Job::host("object/rfl/uses_the_kernel_crate", uses_the_kernel_crate),
    ]
}

fn built(flavour: Flavour) -> Result<(Kernel, Module)> {
    let kernel = flavour.usual_kernel()?;
    let module = module::build(&kernel, flavour, &Sim::with_verbs(&kernel)?.symvers(), &[])?;
    Ok((kernel, module))
}

fn imports(kernel: &Kernel, module: &Module) -> Result<Vec<String>> {
    let mut nm = kernel.root.command("nm");
    nm.args(["--undefined-only", "--just-symbols"]);
    let listed = nm.arg(&module.path).run()?.stdout;
    Ok(listed.lines().map(str::to_owned).collect())
}

/// From the compilers, objtool or modpost.
fn no_warning(flavour: Flavour) -> Result<()> {
    let (_, module) = built(flavour)?;
    let log = &module.log;
    ensure!(
        log.contains("MODPOST"),
        "the log is not of a whole build:\n{log}"
    );
    ensure!(
        !log.to_lowercase().contains("warning"),
        "the build warns:\n{log}"
    );
    Ok(())
}

/// One GPL-only import would keep the module from loading beside the proprietary driver.
fn no_gpl_only_import() -> Result<()> {
    let (kernel, module) = built(Flavour::Portable)?;
    let exports = files::text(kernel.build_file("Module.symvers"))?;
    let gpl_only: Vec<_> = exports
        .lines()
        .filter(|line| line.contains("\tEXPORT_SYMBOL_GPL"))
        .filter_map(|line| line.split('\t').nth(1))
        .collect();
    ensure!(
        gpl_only.contains(&"flush_work"),
        "Module.symvers was misread"
    );
    let mut imports = imports(&kernel, &module)?;
    ensure!(
        imports.iter().any(|name| name == "mutex_lock"),
        "imports: {imports:?}"
    );
    imports.retain(|name| gpl_only.contains(&name.as_str()));
    ensure!(imports.is_empty(), "GPL-only imports: {imports:?}");
    Ok(())
}

/// The crate's allocator and locks are inlined down to helpers that only it calls.
fn uses_the_kernel_crate() -> Result<()> {
    let (kernel, module) = built(Flavour::Rfl)?;
    let imports = imports(&kernel, &module)?;
    for helper in ["rust_helper_krealloc", "rust_helper___mutex_init"] {
        let used = imports.iter().any(|name| name.starts_with(helper));
        ensure!(used, "{helper} is not among {imports:?}");
    }
    Ok(())
}

/// No path to a panic survives optimisation, so the module neither holds nor imports a handler.
fn cannot_panic(flavour: Flavour) -> Result<()> {
    let (kernel, module) = built(flavour)?;
    let symbols = kernel.root.command("nm").arg(&module.path).run()?.stdout;
    ensure!(symbols.contains("init_module"), "symbols:\n{symbols}");
    // Some handlers of `core`, such as `slice_end_index_len_fail`, are not named after panics.
    let panics = |line: &&str| {
        let in_core = line.contains(" U _R") && line.contains("4core");
        line.contains("panic")
            || line.contains("rust_begin_unwind")
            || in_core && line.contains("_fail")
    };
    let found: Vec<_> = symbols.lines().filter(panics).collect();
    ensure!(found.is_empty(), "the module can panic: {found:#?}");
    Ok(())
}
