"""The table of applications that a site starts with."""

# An application; its executables; and words of a job's name that stand for it. All are patterns
# as in the shell, in any letter case. A job named exactly like an executable matches too.
_TABLE = """
ABINIT           | abinit                                            | abinit
Abaqus           | abaqus abq20* explicit_dp                         | abaqus
AlphaFold        | run_alphafold* colabfold_batch                    | alphafold* colabfold
Amber            | pmemd pmemd.* sander sander.*                     | amber amber[12]? pmemd
ANSYS Fluent     | fluent fluent.* fluent_mpi*                       | fluent
ANSYS Mechanical | ansys.e ansysdis* mapdl                           | mapdl
Athena++         | athena                                            |
BerkeleyGW       | epsilon.*.x sigma.*.x absorption.*.x              | berkeleygw
BLAST            | blastn blastp blastx tblastn tblastx psiblast     | blast blast[npx]
Bowtie           | bowtie bowtie-* bowtie2*                          | bowtie bowtie2
BWA              | bwa bwa-mem2*                                     | bwa
Cactus           | cactus_sim                                        |
CASTEP           | castep castep.*                                   | castep
Cell Ranger      | cellranger*                                       | cellranger
CESM             | cesm.exe                                          | cesm cesm2
CHARMM           | charmm                                            | charmm
Chroma           | chroma                                            |
COMSOL           | comsol comsollauncher                             | comsol
CP2K             | cp2k cp2k.*                                       | cp2k
CPMD             | cpmd.x                                            | cpmd
CryoSPARC        | cryosparc*                                        | cryosparc
DL_POLY          | dlpoly.z dl_poly*                                 | dlpoly
E3SM             | e3sm.exe                                          | e3sm
Enzo             | enzo enzo.exe                                     |
FDS              | fds fds_*                                         |
FHI-aims         | aims.x aims.*.x                                   | fhiaims
FLASH            | flash4 flashx                                     | flash4 flashx
GADGET           | gadget[234] p-gadget3                             | gadget[234]
GAMESS           | gamess.*.x rungms                                 | gamess
GATK             | gatk gatk-package*.jar genomeanalysistk.jar       | gatk gatk4
Gaussian         | g03 g09 g16 l[0-9][0-9][0-9].exe l[0-9][0-9][0-9][0-9].exe | g09 g16
GPAW             | gpaw gpaw-python                                  | gpaw
GROMACS          | gmx gmx_* mdrun mdrun_* gromacs                   | gromacs gmx mdrun
HMMER            | hmmsearch hmmscan jackhmmer                       | hmmer hmmsearch
HPCG             | xhpcg xhpcg_*                                     | hpcg
HPL              | xhpl xhpl_*                                       | hpl linpack
ICON             | icon                                              |
IOR              | ior mdtest                                        | ior mdtest
IQ-TREE          | iqtree*                                           | iqtree*
Jupyter          | jupyter jupyter-* ipykernel_launcher              | jupyter*
LAMMPS           | lmp lmp_* lammps                                  | lammps lmp
LS-DYNA          | ls-dyna* lsdyna* mppdyna*                         | lsdyna
Mathematica      | wolframkernel mathkernel                          | mathematica
MATLAB           | matlab                                            | matlab
MILC             | su3_rmd* su3_rhmc* ks_spectrum*                   | milc
MITgcm           | mitgcmuv*                                         | mitgcm
Molpro           | molpro molpro.exe                                 | molpro
MPAS             | atmosphere_model ocean_model                      | mpas
NAMD             | namd namd[23]*                                    | namd namd[23]
Nek5000          | nek5000 nekrs                                     | nek5000 nekrs
NEMO             | nemo.exe                                          |
Nextflow         | nextflow nextflow-*.jar                           | nextflow
NWChem           | nwchem nwchem_*                                   | nwchem
OpenFOAM         | *foam foamrun foammultirun snappyhexmesh          | openfoam* *foam
ORCA             | orca orca_*                                       | orca
ParaView         | pvserver pvbatch pvpython paraview                | paraview
Q-Chem           | qchem qcprog.exe                                  | qchem
QMCPACK          | qmcpack qmcpack_*                                 | qmcpack
Quantum ESPRESSO | pw.x ph.x cp.x neb.x pp.x epw.x projwfc.x         | qe pwscf
RAxML            | raxml-ng* raxmlhpc*                               | raxml*
RELION           | relion relion_*                                   | relion*
ROMS             | roms[gmos]                                        | roms
Rosetta          | rosetta_scripts* *.linuxgccrelease                | rosetta
SAMtools         | samtools bcftools                                 | samtools
SIESTA           | siesta transiesta                                 | siesta
Snakemake        | snakemake                                         | snakemake
SPAdes           | spades.py spades-*                                | spades
SPECFEM          | xspecfem*                                         | specfem*
STAR-CCM+        | star-ccm+ starccm+                                | starccm
Stata            | stata stata-mp stata-se                           | stata
SU2              | su2_cfd*                                          |
TURBOMOLE        | ridft* dscf dscf_* ricc2*                         | turbomole
VASP             | vasp vasp_* vasp.* vasp[56]*                      | vasp vasp[56]
vLLM             | vllm                                              | vllm
WIEN2k           | lapw[012]*                                        | wien2k
WRF              | wrf.exe real.exe                                  | wrf
"""

COMMON = {
    name.strip(): (executables.split(), words.split())
    for name, executables, words in (line.split("|") for line in _TABLE.strip().splitlines())
}
