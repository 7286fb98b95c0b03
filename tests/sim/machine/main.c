// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
/* Loading and unloading of the simulated machine. */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>

#include "machine.h"

static int __init nvsim_init(void)
{
	int err;

	err = memory_init();
	if (err)
		return err;
	err = pci_register_driver(&nic_driver);
	if (err)
		goto undo_memory;
	err = misc_register(&trap_device);
	if (err)
		goto undo_nic;
	err = misc_register(&gpu_device);
	if (err)
		goto undo_traps;
	if (proc_create_single("nvsim", 0444, NULL, counters_show))
		return 0;

	err = -ENOMEM;
	misc_deregister(&gpu_device);
undo_traps:
	misc_deregister(&trap_device);
undo_nic:
	pci_unregister_driver(&nic_driver);
undo_memory:
	memory_exit();
	return err;
}
module_init(nvsim_init);

static void __exit nvsim_exit(void)
{
	remove_proc_entry("nvsim", NULL);
	misc_deregister(&gpu_device);
	misc_deregister(&trap_device);
	pci_unregister_driver(&nic_driver);
	memory_exit();
}
module_exit(nvsim_exit);

MODULE_DESCRIPTION("Simulated GPU and NIC, for tests only");
MODULE_LICENSE("Dual BSD/GPL");
